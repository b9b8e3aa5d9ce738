"""`fit` in two CPU processes that talk over the loopback interface."""

import socket

import pytest
import torch

from .tiny import DEFAULTS, assert_same_weights, run_python


def launch(folder, name):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    run = run_python(
        "-m", "torch.distributed.run", *options, "torchrun_fit.py", folder, name, GLOO_SOCKET_IFNAME=loopback
    )
    paths = [folder / f"{name}-{rank}.pt" for rank in (0, 1)]
    assert all(path.exists() for path in paths), run.stderr
    # Python itself warns that a killed process has left tqdm's lock behind.
    assert "Warning" not in run.stderr.replace("UserWarning: resource_tracker", "")
    return run, [torch.load(path) for path in paths]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("torchrun")


@pytest.fixture(scope="module")
def first(folder):
    run, results = launch(folder, "first")
    assert "SIGKILL" in run.stderr
    return results


def test_both_processes_end_with_the_same_weights_history_and_calibrations_despite_uneven_batches(first, kind):
    (weights, history), (other_weights, other_history) = (results[kind] for results in first)
    assert_same_weights(weights, other_weights)
    assert history == other_history
    assert history["risk"]["shift_spread"] > 0
    assert ("model.additive.share" in weights) == (kind in DEFAULTS)


def test_the_gradient_is_that_of_one_process_on_the_joined_batch(first):
    for results in first:
        assert [len(steps) for steps in results["shared"]] == [4, 3, 1]
        torch.testing.assert_close(results["shared"], results["alone"], rtol=1e-3, atol=1e-3)


def test_a_killed_run_resumes_from_the_one_writers_checkpoint(first, folder):
    assert [path.name for path in folder.glob("checkpoints-*")] == ["checkpoints-0"]
    run, results = launch(folder, "second")
    assert run.returncode == 0, run.stderr
    expected_weights, expected_history = first[0]["vrnn"]
    for (weights, history), steps in results:
        assert_same_weights(weights, expected_weights)
        assert history == expected_history
        assert steps == 4 * (sum(stage != "additive" for stage in history["stage"]) - 1)
