"""The OpenAI-compatible server. `api.Api` answers request bodies, and `app.create_app` puts it behind HTTP."""
