"""Loads a node's TLS files into OpenSSL contexts, and validates them with an in-memory handshake."""

import hashlib
import shlex
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, NoReturn

from qmgr.errors import ConfigError
from qmgr.platform.memory_files import open_memory_file
from qmgr.tls import files
from qmgr.tls.identity import Identity
from qmgr.tls.stream import advance_handshake

# X509_V_FLAG_NO_CHECK_TIME, for which the ssl module has no name.
_VERIFY_NO_CHECK_TIME: Final = 0x200000


@dataclass(frozen=True)
class TlsContexts:
    """A node's contexts for outgoing and incoming connections, and its own identity."""

    client: ssl.SSLContext
    server: ssl.SSLContext
    identity: Identity
    #: The content of the CA file.
    ca_pem: bytes = field(repr=False)
    #: The PEM key, and the password that decrypts it, which is empty for the key in the directory.
    key_pem: bytes = field(repr=False)
    key_password: bytes = field(repr=False)
    #: Encrypts the keys of renewals. It is derived from the directory's key and certificate, so a backup of the store
    #: reveals no key, and new files in the directory supersede every earlier renewal.
    renewal_password: bytes = field(repr=False)


def load_contexts(directory: Path, node: str) -> TlsContexts:
    """Load the files of `node` from `directory`.

    Raises `ConfigError` for any fault that a peer would reject, except for the validity period.
    """
    remedy = f"Run `qmgr tls issue {shlex.quote(node)}` where the CA is, and copy the node's directory to {directory}."
    for name in (files.CERTIFICATE, files.KEY, files.CA_CERTIFICATE):
        if not files.read_file(directory / name):
            raise ConfigError(
                f"{node} has no TLS files: {directory / name} is missing or empty. {remedy} "
                "If there is no CA yet, `qmgr tls init` creates one."
            )
    key, certificate = directory / files.KEY, directory / files.CERTIFICATE
    if key.stat().st_mode & 0o006:
        raise ConfigError(f"The key {key} is accessible to every user. Run: chmod 600 {shlex.quote(str(key))}")
    client, server = (
        _create_context(protocol, directory, remedy) for protocol in (ssl.PROTOCOL_TLS_CLIENT, ssl.PROTOCOL_TLS_SERVER)
    )
    try:
        identity = _run_self_handshake(client, server)
    except ssl.SSLError as error:
        detail = getattr(error, "verify_message", error.reason)
        if "purpose" in str(detail):
            raise ConfigError(
                f"{certificate} is not valid for both client and server authentication. "
                "Ask your CA for one with the extended key usages serverAuth and clientAuth."
            ) from error
        raise ConfigError(
            f"{certificate} is not from a CA in {directory / files.CA_CERTIFICATE}, "
            f"or lacks an intermediate ({detail}). {remedy}"
        ) from error
    if not identity.is_node(node):
        raise ConfigError(f"{certificate} is the certificate of {identity}, not of {node}. {remedy}")
    key_pem = files.read_file(key)
    password = hashlib.sha256(b"".join(key_pem.split()) + identity.chain[0].encode()).hexdigest().encode()
    ca_pem = files.read_file(directory / files.CA_CERTIFICATE)
    return TlsContexts(client, server, identity, ca_pem, key_pem, b"", password)


def load_renewed_contexts(base: TlsContexts, renewal_pem: bytes, node: str) -> TlsContexts:
    """Load `renewal_pem`: a key that is encrypted with the password of `base`, and its certificate chain.

    Raises `ConfigError` unless it is a certificate of `node` from a CA of `base`. The validity period is not checked.
    """
    client, server = create_peer_context(ssl.PROTOCOL_TLS_CLIENT), create_peer_context(ssl.PROTOCOL_TLS_SERVER)
    try:
        with open_memory_file(base.ca_pem) as ca_path, open_memory_file(renewal_pem) as renewal_path:
            for context in client, server:
                context.load_verify_locations(ca_path)
                context.load_cert_chain(renewal_path, password=base.renewal_password)
        identity = _run_self_handshake(client, server)
    except OSError as error:
        detail = getattr(error, "verify_message", None) or getattr(error, "reason", None) or error
        raise ConfigError(f"The renewed certificate does not match this node's key or CA ({detail}).") from error
    if not identity.is_node(node):
        raise ConfigError(f"The renewed certificate is that of {identity}, not of {node}.")
    return TlsContexts(client, server, identity, base.ca_pem, renewal_pem, base.renewal_password, base.renewal_password)


def create_peer_context(protocol: int) -> ssl.SSLContext:
    """Return a context for connections between nodes, with no certificates loaded."""
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    # This allows trusting only the intermediate CA that issues node certificates, instead of the whole root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if protocol == ssl.PROTOCOL_TLS_SERVER:
        context.num_tickets = 0  # A resumed session would skip certificate verification.
    return context


def create_listener_context(contexts: TlsContexts) -> ssl.SSLContext:
    """Return a server context with the certificate of `contexts`, for clients that present none.

    TLS 1.2 is allowed, for older platforms.
    """
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    chain = contexts.identity.chain
    with (
        open_memory_file("".join(chain[:-1] or chain).encode()) as chain_path,
        open_memory_file(contexts.key_pem) as key_path,
    ):
        context.load_cert_chain(chain_path, key_path, contexts.key_password)
    return context


def _create_context(protocol: int, directory: Path, remedy: str) -> ssl.SSLContext:
    key, certificate = directory / files.KEY, directory / files.CERTIFICATE

    def reject_passphrase() -> NoReturn:
        raise ConfigError(f"{key} has a passphrase, which the daemon cannot prompt for. Remove it with `openssl pkey`.")

    context = create_peer_context(protocol)
    try:
        context.load_verify_locations(directory / files.CA_CERTIFICATE)
    except OSError as error:
        raise ConfigError(f"{directory / files.CA_CERTIFICATE} is not a PEM certificate. {remedy}") from error
    try:
        context.load_cert_chain(certificate, key, reject_passphrase)
    except OSError as error:
        reason = getattr(error, "reason", None)
        if reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ConfigError(f"{key} is not the key of {certificate}. {remedy}") from error
        detail = f" ({reason.lower().replace('_', ' ')})" if reason else ""
        raise ConfigError(
            f"{certificate} and {key} are not a usable PEM certificate and key{detail}. {remedy}"
        ) from error
    return context


def _run_self_handshake(client: ssl.SSLContext, server: ssl.SSLContext) -> Identity:
    """Have OpenSSL verify the files as a peer would. This also avoids importing a certificate parser at startup."""
    client_to_server, server_to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    sessions = []
    for context, input_buffer, output_buffer in (
        (client, server_to_client, client_to_server),
        (server, client_to_server, server_to_client),
    ):
        # A session copies the flags when it is created. A node whose certificate has expired must still start.
        flags = context.verify_flags
        context.verify_flags |= _VERIFY_NO_CHECK_TIME
        sessions.append(context.wrap_bio(input_buffer, output_buffer, server_side=context is server))
        context.verify_flags = flags
    for session in sessions * 3:
        advance_handshake(session)
    return Identity.from_session(sessions[1])
