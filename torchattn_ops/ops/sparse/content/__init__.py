"""Sol by content: order tokens so that a block holds similar ones, and use the blocks' spread."""
