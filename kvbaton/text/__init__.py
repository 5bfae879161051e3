"""Between text and token ids: prompts and grammars on the way in; characters, reasoning and tool calls coming out."""
