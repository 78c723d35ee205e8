def require_read_as_today(*arguments: object) -> None:  # REMOVE
    pass
