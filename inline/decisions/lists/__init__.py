"""Lists of addresses, read as their publishers ship them."""
