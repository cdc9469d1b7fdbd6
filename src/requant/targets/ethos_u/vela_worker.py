"""Vela, imported once and forked for each run, as a script that imports nothing of requant.

Each line on stdin is a JSON pair: Vela's arguments, and a file for what it prints. The answer is a line with the exit
status. Every run starts from the state of a fresh import, so it gives what a new process would.
"""

import json
import os
import sys
import traceback


def run(arguments: list[str], log: str) -> int:
    from ethosu.vela.vela import main

    file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(file, 1)
    os.dup2(file, 2)
    sys.argv[1:] = arguments
    try:
        return int(main() or 0)
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


if __name__ == "__main__":
    import ethosu.vela.vela  # noqa: F401

    for line in sys.stdin:
        if (child := os.fork()) == 0:
            os._exit(run(*json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
