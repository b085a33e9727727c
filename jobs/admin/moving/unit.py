"""The systemd unit that runs this installation as this user, so that it can log in as `recrawl init` did."""

import os
import pwd
import re
import sys
from collections.abc import Mapping
from pathlib import Path

_UNIT = """\
[Unit]
Description=recrawl: puts a crawler's skipped URLs back in its queue
Wants=network-online.target
After=network-online.target

[Service]
Type=notify
User={user}
WorkingDirectory=-{folder}
ExecStart={recrawl} serve
ExecReload=/bin/kill -HUP $MAINPID
# After a wrong edit the daemon keeps its old jobs, and this makes the reload fail.
ExecReload={recrawl} check
SyslogIdentifier=recrawl
WatchdogSec=60
Restart=on-failure
RestartSec=5
# Exit status 2 means wrong settings, which a restart does not cure.
RestartPreventExitStatus=2
KillMode=mixed
TimeoutStopSec=75
OOMPolicy=continue
{environment}
{surroundings}
[Install]
WantedBy=multi-user.target
"""
_AS_UNDER_CRON = """\
# As under cron, commands have no sandbox, and get this PATH unless /etc/environment has another.
Environment=PATH=/usr/bin:/bin
EnvironmentFile=-/etc/environment
"""
_SANDBOX = """\
# The daemon may read what its user may, but write only in ReadWritePaths.
# To run commands from a crontab, delete this paragraph.
ProtectSystem=strict
ReadWritePaths={writable}
CapabilityBoundingSet=CAP_DAC_OVERRIDE
NoNewPrivileges=yes
LockPersonality=yes
MemoryDenyWriteExecute=yes
PrivateDevices=yes
ProtectClock=yes
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM
"""
# Every user can read a unit, so these are only the variables of a login that hold no secret.
_FOR_THE_LOGIN = re.compile(r"PG(?!PASSWORD|SSLPASSWORD)[A-Z]+|SSL_CERT_(FILE|DIR)|PYTHONPATH")


def unit_text(env_file: Path, environ: Mapping[str, str], *, runs_commands: bool, sqlite_file: Path | None) -> str:
    variables = {name: value for name, value in environ.items() if _FOR_THE_LOGIN.fullmatch(name)}
    program = [sys.executable, "-P", "-m", "scheduler", "--env-file", str(env_file)]
    writable = ["/tmp", "/var/tmp", *([str(sqlite_file.resolve().parent)] if sqlite_file else [])]
    return _UNIT.format(
        user=_own_user(),
        folder=os.getcwd().replace("%", "%%"),  # A login may name a certificate by a relative path.
        recrawl=" ".join(map(_quoted, program)).replace("$", "$$"),
        environment="".join(f"Environment={_quoted(f'{name}={value}')}\n" for name, value in variables.items()),
        surroundings=_AS_UNDER_CRON if runs_commands else _SANDBOX.format(writable=" ".join(map(_quoted, writable))),
    )


def _own_user() -> str:
    """After `su` without a dash, the environment may still name the user before."""
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


def _quoted(word: str) -> str:
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w%+=:,./@-]+", word):
        return word
    return '"' + re.sub(r'["\\]', r"\\\g<0>", word).replace("\n", r"\n") + '"'
