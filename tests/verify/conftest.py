from support.comparisons import (  # noqa: F401
    _answers,
    _no_failure_is_kept_from_another_test,
    quick,
    said,
    verify,
)
