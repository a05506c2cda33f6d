"""Inline's iptables chains and ipsets: planning them, installing them and reading them back."""
