"""Sol by content: order the tokens, measure the spread in their blocks, and use it."""
