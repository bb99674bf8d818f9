import pytest
import scipy.linalg  # noqa: F401  (loads the BLAS that is limited below)
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    """ASE's cell filter wakes BLAS's threads for 3 × 3 matrices, and they spin on the cores that the model needs."""
    with threadpool_limits(1, user_api="blas"):
        yield
