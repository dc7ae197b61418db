"""Child processes that cannot outlive their parent."""

HOST = "127.0.0.1"  # the only address at which any of them listens
