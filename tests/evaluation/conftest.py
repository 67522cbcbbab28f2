from tests.support.evaluations import played

__all__ = ["played"]
