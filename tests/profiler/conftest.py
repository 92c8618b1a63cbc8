import pytest

from rljob_api.profile import ProfileSpec
from support.tiny import spec_fields
from support.user_modules import own_modules  # noqa: F401


@pytest.fixture(scope="session")
def profile_of():
    return lambda model="unused", **sections: ProfileSpec.model_validate(spec_fields(model, **sections))
