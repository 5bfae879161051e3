from tests.server.conftest import served, servers

__all__ = ["served", "servers"]
