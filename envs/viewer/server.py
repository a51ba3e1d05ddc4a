"""The viewer's web server: where it listens, and who has its page open."""

import contextlib
import io
import os
import socket
import sys
import threading
import time
import webbrowser

import viser

from manibench.envs.utils.errors import UsageError, check_int, check_name

LOOPBACK = "127.0.0.1"
_USUAL_PORT = 8080
_SECONDS_TO_RELOAD = 10.0
"""A page that is away for longer has been closed."""


def check_address(host: str, port: int | None) -> None:
    """Raise unless a server can listen there. viser would take another port, or wait for ever on a wrong host."""
    number = 0 if port is None else check_int("The viewer's port", port, 0, 65535)
    family = socket.AF_INET6 if ":" in check_name("The viewer's host", host) else socket.AF_INET
    try:
        socket.create_server((host, number), family=family).close()
    except (OSError, TypeError) as error:  # A name that cannot be encoded is a TypeError.
        where = host if port is None else f"{host}, port {port}"
        raise UsageError(f"The viewer cannot listen on {where}: {error}. Choose another host or port.") from error


class Server(viser.ViserServer):
    def __init__(self, host: str, port: int | None, title: str) -> None:
        """Without a `port`, it takes the first free one from 8080. With 0, the system chooses."""
        check_address(host, port)
        with contextlib.redirect_stdout(io.StringIO()):  # viser prints a banner, however it is set.
            super().__init__(host, _USUAL_PORT if port is None else port, label=title, verbose=False)
        self.gui.configure_theme(show_logo=False, show_share_button=False)
        self.gui.main_panel.dock_right()
        name = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        self.url = f"http://{name}:{self.get_port()}"
        self.has_been_opened = False
        self._tabs: set[int] = set()
        self._left_at = time.monotonic()
        self._is_stopped = False
        self.on_client_connect(self._add_tab)
        self.on_client_disconnect(self._remove_tab)

    @property
    def is_watched(self) -> bool:
        return bool(self._tabs)

    @property
    def is_closed(self) -> bool:
        """Whether it has stopped, or the last tab has gone and not come back."""
        if self._is_stopped:
            return True
        return self.has_been_opened and not self.is_watched and time.monotonic() - self._left_at > _SECONDS_TO_RELOAD

    def announce(self) -> None:
        host, port = self.get_host(), self.get_port()
        print(f"The viewer is at {self.url}", flush=True)
        if not host.startswith("127.") and host not in ("localhost", "::1"):
            print("Warning: it has no password, so anyone who can reach that address can use it.", file=sys.stderr)
        elif "SSH_CONNECTION" in os.environ:
            tunnel = f"{port}:{self.url.removeprefix('http://')}"
            print(f"To reach it from your own machine: ssh -N -L {tunnel} {socket.gethostname()}", flush=True)

    def open_browser(self) -> None:
        """Only where there is a desktop, or a `BROWSER` is set. Elsewhere, Python might start one in the terminal."""
        has_desktop = sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
        if os.environ.get("BROWSER") or (has_desktop and "SSH_CONNECTION" not in os.environ):
            threading.Thread(target=webbrowser.open, args=(self.url,), daemon=True).start()

    def request_share_url(self, verbose: bool = True) -> None:
        """Do nothing. viser would publish the page on the internet, at the request of any tab."""

    def stop(self) -> None:
        if not self._is_stopped:
            self._is_stopped = True
            with contextlib.redirect_stdout(io.StringIO()):
                super().stop()

    async def _add_tab(self, client: viser.ClientHandle) -> None:
        self._tabs.add(client.client_id)
        self.has_been_opened = True

    async def _remove_tab(self, client: viser.ClientHandle) -> None:
        self._left_at = time.monotonic()  # First, as another thread may be asking `is_closed`.
        self._tabs.discard(client.client_id)
