import os
import signal

from requant.targets.ethos_u import vela_process


def test_a_forked_run_ends_as_a_plain_one_and_a_lost_worker_is_done_without(tmp_path):
    arguments = [str(tmp_path / "größe.tosa")]
    with vela_process.one_import():
        status, log = vela_process.run(arguments, tmp_path)
        assert status > 0 and "größe.tosa" in log and (tmp_path / "vela.log").exists()
        os.kill(vela_process._WORKER.get()().pid, signal.SIGKILL)
        again, plain = vela_process.run(arguments, tmp_path)
    assert (again, plain.strip().splitlines()[-1]) == (status, log.strip().splitlines()[-1])
