"""nginx's access log: following it, reading its lines and running the rate rules on them."""
