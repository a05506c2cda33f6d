"""The kernel's packet queue: reading packets in batches, and answering them."""
