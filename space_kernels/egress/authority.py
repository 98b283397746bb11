"""The user's certificate authority, under which the proxy ends a guest's TLS."""

import datetime
import functools
import os
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from space_kernels.base.files import locked, write_atomically
from space_kernels.egress.addresses import Host
from space_kernels.errors import SpaceKernelsError

_PEM = serialization.Encoding.PEM
_DAY = datetime.timedelta(days=1)
_TRUST_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "AWS_CA_BUNDLE",
    "HTTPLIB2_CA_CERTS",
    "CONDA_SSL_VERIFY",
    "MAMBA_SSL_VERIFY",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)


def trust_variables(bundle: str) -> dict[str, str]:
    """Makes a guest's programs trust the bundle at this path in the guest."""
    return dict.fromkeys(_TRUST_VARIABLES, bundle)


class Authority:
    def __init__(self, folder: Path) -> None:
        """Blocks. Makes the authority on first use."""
        path = folder / "authority.pem"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with locked(folder / "authority.lock"):
                if not path.exists():
                    write_atomically(path, _new_authority())
            pem = path.read_bytes()
            key = serialization.load_pem_private_key(pem, None)
            self._certificate = x509.load_pem_x509_certificate(pem)
            if not isinstance(key, ec.EllipticCurvePrivateKey):
                raise ValueError("its key is of another type")
        except (OSError, ValueError, TypeError) as error:
            raise SpaceKernelsError(
                f"The certificate authority {path} cannot be used: {error}.",
                "Fix its permissions, or delete it and restart your kernels to get a new one.",
            ) from error
        self._key = key
        self.certificate_pem = self._certificate.public_bytes(_PEM).decode()
        self._cached = functools.lru_cache(maxsize=512)(self._new_context)

    def context(self, host: Host) -> ssl.SSLContext:
        """A server context for the host. Each day has its own, so none outlives its certificate."""
        return self._cached(host, datetime.date.today())

    def _new_context(self, host: Host, _day: datetime.date) -> ssl.SSLContext:
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.DNSName(host) if isinstance(host, str) else x509.IPAddress(host)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        certificate = (
            _draft("space-kernels proxy", key, days=30, issuer=self._certificate.subject)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(issuer, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_RENEGOTIATION
        # The ticket also acknowledges the handshake, which spares some clients a 40 ms wait.
        context.num_tickets = 1
        # The first that the client offers wins, so h2 marks a client that speaks nothing else.
        context.set_alpn_protocols(["http/1.1", "h2"])
        # The ssl module loads keys only from files, and this one need not touch a disk.
        with open(os.memfd_create("leaf"), "wb", buffering=0) as file:
            file.write(_bundle(key, certificate))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


def _new_authority() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    draft = _draft(f"space-kernels authority {os.urandom(4).hex()}", key, days=20 * 365)
    return _bundle(key, draft.sign(key, hashes.SHA256()))


def _draft(
    name: str, key: ec.EllipticCurvePrivateKey, *, days: int, issuer: x509.Name | None = None
) -> x509.CertificateBuilder:
    """With no issuer, it is the authority's own."""
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    signs_certificates = issuer is None
    now = datetime.datetime.now(datetime.UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    constraints = x509.BasicConstraints(signs_certificates, 0 if signs_certificates else None)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer or subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _DAY)
        .not_valid_after(now + days * _DAY)
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _bundle(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> bytes:
    private = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private + certificate.public_bytes(_PEM)
