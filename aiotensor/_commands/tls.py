"""The `ssl=` that the command line's TLS options stand for.

Options that contradict each other, or files that can't be used, are errors of the command line:
they never mean less protection than was asked for. `cli` needs this before it imports torch.
"""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn, TypeAlias

import typer

Setting: TypeAlias = ssl.SSLContext | Literal[False] | None
"""False is `--no-tls`. None is no option at all, which is refused off loopback."""


@dataclass(frozen=True)
class Tls:
    cert: Path | None
    key: Path | None
    ca: Path | None
    off: bool

    def for_server(self) -> Setting:
        if self.ca and not self.cert:
            raise typer.BadParameter("the server needs its own --cert too", param_hint="--ca")
        context = self._context(ssl.Purpose.CLIENT_AUTH, wanted=False)
        if context and self.ca:
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def for_client(self, wanted: bool) -> Setting:
        return self._context(ssl.Purpose.SERVER_AUTH, wanted)

    def _context(self, purpose: ssl.Purpose, wanted: bool) -> Setting:
        if self.key and not self.cert:
            raise typer.BadParameter("it needs --cert too", param_hint="--key")
        if not (wanted or self.cert or self.ca):
            return False if self.off else None
        if self.off:
            raise typer.BadParameter("it contradicts the other TLS options", param_hint="--no-tls")
        try:
            context = ssl.create_default_context(purpose, cafile=self.ca)
        except ssl.SSLError as error:
            message = f"{self.ca} holds no PEM certificate ({error})"
            raise typer.BadParameter(message, param_hint="--ca") from None
        if self.cert:
            try:
                context.load_cert_chain(self.cert, self.key, password=self._refuse_encrypted)
            except ssl.SSLError as error:
                message = f"expected a PEM certificate, and its key there or in --key ({error})"
                raise typer.BadParameter(message, param_hint="--cert") from None
        return context

    def _refuse_encrypted(self) -> NoReturn:
        """Left to itself, OpenSSL would ask for the password on the terminal."""
        path = self.key or self.cert
        raise typer.BadParameter(
            f"the key in {path} is encrypted: decrypt it with `openssl pkey -in {path} -out NEW`",
            param_hint="--key" if self.key else "--cert",
        )
