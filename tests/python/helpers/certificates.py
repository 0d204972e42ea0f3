"""Authorities and certificates for the tests, made by the openssl command."""

import subprocess


def _openssl(*arguments):
    subprocess.run(["openssl", *map(str, arguments)], check=True, capture_output=True)


def _make(stem, *options):
    certificate, key = stem.with_suffix(".pem"), stem.with_suffix(".key")
    _openssl(
        *("req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"),
        *("-subj", f"/CN={stem.name}", "-out", certificate, "-keyout", key, *options),
    )
    return certificate, key


class Authority:
    def __init__(self, folder, name="ca"):
        self._folder = folder
        self.ca_file, self._key = _make(folder / name, "-days", 90)

    def issue(self, name="node", hosts="IP:127.0.0.1,DNS:localhost", days=60):
        """The keys of a [tls] section."""
        certificate, key = _make(
            self._folder / name,
            *("-CA", self.ca_file, "-CAkey", self._key, "-days", days),
            *("-addext", f"subjectAltName={hosts}", "-addext", "basicConstraints=CA:FALSE"),
            *("-addext", "extendedKeyUsage=serverAuth"),
        )
        return {"cert_file": str(certificate), "key_file": str(key), "ca_file": str(self.ca_file)}
