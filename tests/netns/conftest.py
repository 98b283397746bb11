from tests.egress.conftest import shared_world, world

__all__ = ["shared_world", "world"]
