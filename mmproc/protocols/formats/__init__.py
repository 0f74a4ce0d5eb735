"""How a family writes thoughts and tool calls: the parsers' base classes, and the shapes that are shared."""
