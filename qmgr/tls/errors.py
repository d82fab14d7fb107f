"""Translates OpenSSL's errors and alerts into messages that give the cause and the remedy."""

import ssl
from typing import Final

_UNKNOWN_CA_TEMPLATE = "another CA than {} trusts. Use the same ca.crt on both nodes, with certificates issued from it."
_REMOTE_UNKNOWN_CA = "The other side's certificate is from " + _UNKNOWN_CA_TEMPLATE.format("this node")
_LOCAL_UNKNOWN_CA = "The other side refused this node's certificate: it is from " + _UNKNOWN_CA_TEMPLATE.format(
    "that side"
)
_RENEWAL_REMEDY = "renew it with `qmgr node invite NODE` on a managing node, or with: qmgr tls issue NODE"
_NOT_TLS = "The other side does not use TLS. Is it a qmgr node, and is insecure = true set only in its file?"
_UNSUPPORTED_VERSION = "The other side does not use TLS 1.3. Is it a qmgr node?"

CLOSED_DURING_HANDSHAKE: Final = (
    "The other side closed the connection during the TLS handshake: it does not use TLS "
    "(is insecure = true set only in its file?), or the connection failed."
)

# By X509_V_ERR_* number, from openssl/x509_vfy.h.
_TEXT_BY_VERIFY_CODE: Final = {
    **dict.fromkeys((2, 7, 18, 19, 20, 21), _REMOTE_UNKNOWN_CA),
    9: "The other side's certificate is not yet valid. Check the clocks of this node and of the CA's machine.",
    10: f"The other side's certificate has expired. Check this node's clock, or {_RENEWAL_REMEDY}",
}

_TEXT_BY_REASON: Final = {
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "The other side sent no certificate. Create one with: qmgr tls issue NODE",
    "TLSV13_ALERT_CERTIFICATE_REQUIRED": "The other side refused this node: it received no certificate.",
    "TLSV1_ALERT_UNKNOWN_CA": _LOCAL_UNKNOWN_CA,
    # Sent for a bad signature, which is what another CA with the same name causes.
    "TLSV1_ALERT_DECRYPT_ERROR": _LOCAL_UNKNOWN_CA,
    "SSLV3_ALERT_CERTIFICATE_EXPIRED": (
        f"The other side refused this node's certificate: it has expired. Check that side's clock, or {_RENEWAL_REMEDY}"
    ),
    # TLS has no alert for "not yet valid"; OpenSSL sends this one.
    "SSLV3_ALERT_BAD_CERTIFICATE": (
        "The other side refused this node's certificate as not yet valid, or else as unusable. "
        "Check that side's clock; its log has the exact reason."
    ),
    "SSLV3_ALERT_CERTIFICATE_REVOKED": "The other side refused this node's certificate: it is revoked.",
    "UNSUPPORTED_PROTOCOL": _UNSUPPORTED_VERSION,
    "TLSV1_ALERT_PROTOCOL_VERSION": _UNSUPPORTED_VERSION,
    **dict.fromkeys(
        (
            "WRONG_VERSION_NUMBER",
            "HTTP_REQUEST",
            "HTTPS_PROXY_REQUEST",
            "UNKNOWN_PROTOCOL",
            "PACKET_LENGTH_TOO_LONG",
            "RECORD_LAYER_FAILURE",
        ),
        _NOT_TLS,
    ),
    "DECRYPTION_FAILED_OR_BAD_RECORD_MAC": "TLS data was damaged in transit. Check the link.",
}


class TlsHandshakeError(Exception):
    """The TLS handshake failed. The message says which side rejected it, and why."""


def describe_tls_error(error: ssl.SSLError) -> str:
    """Return a message for operators that explains `error`."""
    if isinstance(error, ssl.SSLCertVerificationError):
        default_text = f"The other side's certificate is unusable: {error.verify_message}."
        return _TEXT_BY_VERIFY_CODE.get(error.verify_code, default_text)
    reason = getattr(error, "reason", None) or str(error)
    return _TEXT_BY_REASON.get(reason, f"TLS failed: {reason.lower().replace('_', ' ')}.")
