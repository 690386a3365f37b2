"""A certificate for a test server, and clients that trust it."""

import ssl

import trustme

from tests.http.fixtures import connect

AUTHORITY = trustme.CA()


def tls_flags(folder):
    certificate = AUTHORITY.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    return "--tls-cert-file", folder / "cert.pem", "--tls-key-file", folder / "key.pem"


def trusting():
    AUTHORITY.configure_trust(context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    return context


def open_socket(server):
    if server.url.startswith("https"):
        return trusting().wrap_socket(connect(server), server_hostname="127.0.0.1")
    return connect(server)
