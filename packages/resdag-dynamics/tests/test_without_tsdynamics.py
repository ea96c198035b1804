import subprocess
import sys

SCRIPT = """
import sys, pytest, resdag
sys.modules["tsdynamics"] = None
for call in [
    lambda: resdag.dynamics.system_names(),
    lambda: resdag.dynamics.orbit("Lorenz", 10),
    lambda: resdag.dynamics.lyapunov_spectrum("Lorenz"),
    lambda: resdag.dynamics.attractor_dimension([1, 2, 3]),
    lambda: resdag.dynamics.score_systems(print, ["Lorenz"]),
    lambda: resdag.metrics.largest_lyapunov([1, 2, 3], from_="data", dt=1),
    lambda: resdag.metrics.largest_lyapunov(object()),
]:
    with pytest.raises(ImportError, match="tsdynamics"):
        call()
"""


def test_each_entry_point_names_the_missing_dependency():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
