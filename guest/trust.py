"""Makes the programs that bring their own list of authorities trust the gateway's too.

Most read a variable that the host sets. certifi reads none, and Java reads no PEM file.
"""

import base64
import glob
import hashlib
import os
import re
import struct
import zipfile
from pathlib import Path

FOLDER = Path("/run/space")  # the same for the agent and for the kernel
_FOR_PYTHON, _FOR_JAVA = "python.zip", "cacerts"
_STANDARD_LIBRARIES = ("usr", "usr/local", "opt/*", "opt/space/python")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----([^-]+)-----END CERTIFICATE-----")


def install(root: str, bundle: str, folder: Path = FOLDER) -> None:
    (folder / _FOR_JAVA).write_bytes(_java_store(bundle))
    with zipfile.ZipFile(folder / _FOR_PYTHON, "w") as archive:
        archive.writestr(
            "sitecustomize.py", Path(__file__).with_name("sitecustomize.py").read_text()
        )
    # Python and its venvs look in lib/python3N.zip, even when PYTHONPATH is replaced or ignored.
    for prefix in _STANDARD_LIBRARIES:
        for found in glob.glob(f"{root}/{prefix}/lib/python3.*/os.py"):
            library = Path(found).parent
            link = library.with_name(library.name.replace(".", "") + ".zip")
            # A link in the image may lead out of it, as seen from here.
            if library.resolve().is_relative_to(root) and not os.path.lexists(link):
                link.symlink_to(folder / _FOR_PYTHON)


def with_variables(env: dict[str, str], folder: Path = FOLDER) -> dict[str, str]:
    """For Pythons and Javas that are installed later. Of two Java options, the last counts."""
    if not (folder / _FOR_JAVA).exists():  # the guest has no network
        return env
    python = [str(folder / _FOR_PYTHON), env.get("PYTHONPATH")]
    java = [f"-Djavax.net.ssl.trustStore={folder / _FOR_JAVA}", env.get("JAVA_TOOL_OPTIONS")]
    return env | {
        "PYTHONPATH": ":".join(filter(None, python)),
        "JAVA_TOOL_OPTIONS": " ".join(filter(None, java)),
    }


def _java_store(bundle: str) -> bytes:
    """A JKS file of trusted certificates, which every Java reads, under the usual password."""

    def text(words: str) -> bytes:
        return struct.pack("!H", len(words)) + words.encode()

    certificates = [base64.b64decode(each) for each in _CERTIFICATE.findall(bundle)]
    store = struct.pack("!III", 0xFEEDFEED, 2, len(certificates))
    for number, certificate in enumerate(certificates):
        store += struct.pack("!I", 2) + text(f"authority-{number}") + bytes(8) + text("X.509")
        store += struct.pack("!I", len(certificate)) + certificate
    salt = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"  # the format's own constant
    return store + hashlib.sha1(salt + store).digest()
