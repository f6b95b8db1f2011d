from support import DEVICE, ROOT, run_python


def test_quickstart():
    lines = run_python(ROOT / "examples/quickstart.py", "--tokens", 1024).stdout.splitlines()
    rows = {line.split()[0]: line.split() for line in lines if line.startswith(("sage", "sol"))}
    for _, backend, error, *_ in rows.values():
        assert (backend == "torch") == (DEVICE.type == "cpu")
        assert 0 < float(error) < 0.25
    assert set(rows) == {"sage", "sol"}
