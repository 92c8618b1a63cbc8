from support.user_modules import own_modules  # noqa: F401
