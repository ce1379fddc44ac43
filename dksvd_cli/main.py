"""The entry point. It imports only the command that is run, so that --help is quick."""

import argparse
import atexit
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from dksvd.base.errors import DksvdError
from dksvd.base.version import RELEASE
from dksvd_cli.output import say

_OBJECTS_BETWEEN_COLLECTIONS = 20_000

COMMANDS = {
    "demo": "train on bundled digits across real daemons on this machine",
    "fit": "train on one file",
    "simulate": "train across files, or parts of one, with a daemon for each on this machine",
    "describe": "write the cohort table of files or of running sites",
    "evaluate": "score a model on a labelled file, or across running sites",
    "predict": "write a class and probabilities for each row of a file",
    "report": "describe a model and its run in one HTML page",
    "provision": "make the folders and keys of a federation",
    "request": "make a member's own keys, and a request for the authority to sign",
    "sign": "sign a request, and enter the member in the roster",
    "serve": "run a site's daemon",
    "relay": "run a relay, for sites that accept no inbound connection",
    "check": "find what would stop a run, and print the firewall table",
    "train": "train across running sites",
    "status": "show what each site is doing",
    "approve": "list or approve the jobs that wait for a site's owner",
    "audit": "search what leaves the sites for rows",
    "reproduce": "run the paper's experiments and draw its figure",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"error: {message} (see {self.prog} --help)")
        raise SystemExit(2)


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="dksvd", description="Train one classifier across sites; every row stays where it is."
    )
    parser.add_argument("--version", action="version", version=f"cloud-dksvd {RELEASE}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        if name in words[:1]:
            module = import_module(f"dksvd_cli.commands.{name}")
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="print one JSON object")
            command.set_defaults(run=module.run)
    args, unknown = parser.parse_known_args(words or ["--help"])
    if unknown:  # argparse would point to the help that lists only the commands.
        commands.choices.get(words[0], parser).error(f"unrecognized arguments: {' '.join(unknown)}")
    return args


def main(words: Sequence[str] | None = None) -> int:
    # Loading the libraries makes many objects that live to the end. Searching them for cycles again
    # and again, and once more on the way out, would take a quarter of a short command's time.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    # gRPC logs each failed handshake by itself; we name the cause in our own words.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack the letters of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    for number in signal.SIGTERM, signal.SIGHUP:  # so that clean-up runs for them too
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    # The commands say this themselves, with exact counts.
    warnings.filterwarnings("ignore", ".*(outside the training range|new to the model)")
    try:
        args = _parse(sys.argv[1:] if words is None else words)
        return args.run(args) or 0
    except DksvdError as error:
        say(f"error: {error}")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        say(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except MemoryError:
        say("error: out of memory")
    except KeyboardInterrupt:
        say("interrupted")
        return 130
    return 1
