from support.containers import engine  # noqa: F401
from support.user_modules import own_modules  # noqa: F401
