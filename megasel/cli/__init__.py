"""One small module per command. torch is imported only after the flags are parsed."""
