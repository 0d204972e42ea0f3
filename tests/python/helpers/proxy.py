"""A TCP proxy on loopback that breaks connections at a chosen point, or partitions their ends."""

import contextlib
import itertools
import socket
import threading
import time


def endpoint(address):
    host, port = address.rsplit(":", 1)
    return host, int(port)


def hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Forwards to its targets in turn. Each fault is armed by a method, and happens once.

    With `stay_down`, new connections are closed at once after the fault, until `down` is cleared.
    The partitions `stall`, `sever` and `abandon` begin at once, and last until `heal`.
    """

    def __init__(self, *targets):
        self.cuts = 0
        self.down = False
        self.carried = 0  # Bytes, in both directions.
        self.heard = None  # If it is a bytearray, all that clients send is added to it.
        self.rate = None  # Bytes a second, for each direction of each connection.
        self._targets = itertools.cycle(map(endpoint, targets))
        self._lock = threading.Lock()
        self._fault = None
        self._stay_down = False
        self._allowance = 0
        self._held = None
        self._answered = threading.Event()
        self._flowing = {"request": threading.Event(), "reply": threading.Event()}
        self.heal()
        self._connections = []  # Pairs of sockets: to the client, and to the node.
        self._abandoned = set()
        self._vanished = set()
        self._threads = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def cut_request(self, after=0, stay_down=False):
        """The node gets `after` more bytes, and then the connection is cut."""
        self._arm("request", stay_down, after)

    def cut_reply(self, after=0, stay_down=False):
        """The client gets `after` more bytes, and then the connection is cut."""
        self._arm("reply", stay_down, after)

    def hold_request(self, stay_down=False):
        """The client is cut off, and its next bytes wait for `deliver_held`."""
        self._arm("hold", stay_down, 0)

    def deliver_held(self):
        """Gives the node the held bytes on their old connection, and waits for its answer."""
        node, data = self._held
        node.sendall(data)
        assert self._answered.wait(30)

    def stall(self, directions=("request", "reply")):
        """Connections stay open, and their bytes wait."""
        for direction in directions:
            self._flowing[direction].clear()

    def sever(self):
        """Both ends see their connections close."""
        self.down = True
        with self._lock:
            hang_up(*itertools.chain(*self._connections))

    def abandon(self):
        """Clients see their connections close. The node is left with its ends, open and silent."""
        self.down = True
        with self._lock:
            for client, node in self._connections:
                self._abandoned.add(node)
                hang_up(client)

    def vanish(self):
        """The open connections swallow their bytes from now on, and neither end is told."""
        with self._lock:
            self._vanished.update(*self._connections)

    def clients(self):
        """The sockets of the connections that are open."""
        with self._lock:
            return [client for client, _ in self._connections]

    def heal(self):
        self.down = False
        for flowing in self._flowing.values():
            flowing.set()

    def close(self):
        hang_up(self._listener)
        self._acceptor.join()
        self.sever()
        self.heal()
        for thread in self._threads:
            thread.join()
        for each in itertools.chain([self._listener], *self._connections):
            each.close()

    def _arm(self, fault, stay_down, allowance):
        with self._lock:
            self._fault, self._stay_down, self._allowance = fault, stay_down, allowance

    def _cut_point(self, fault, size):
        """How many of `size` bytes pass before `fault` happens; None if it does not."""
        with self._lock:
            if self._fault != fault:
                return None
            if size <= self._allowance:
                self._allowance -= size
                return None
            self._fault = None
            self.down = self._stay_down
            self.cuts += 1
            return self._allowance

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if self.down or not (node := self._dial()):
                    client.close()
                    continue
                for each in client, node:
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with self._lock:
                    self._connections.append((client, node))
                self._threads.append(threading.Thread(target=self._carry, args=(client, node)))
                self._threads[-1].start()

    def _dial(self):
        with contextlib.suppress(OSError):
            return socket.create_connection(next(self._targets))

    def _carry(self, client, node):
        replies = threading.Thread(target=self._pump, args=(node, client, "reply"))
        replies.start()
        self._pump(client, node, "request")
        replies.join()
        with self._lock:
            if node not in self._abandoned:
                self._connections.remove((client, node))
                client.close()
                node.close()

    def _pump(self, source, sink, direction):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                self._flowing[direction].wait()
                if source in self._vanished:
                    continue
                if self.heard is not None and direction == "request":
                    self.heard += data
                if self._held and self._held[0] is source:
                    self._answered.set()
                    continue
                if direction == "request" and self._cut_point("hold", len(data)) is not None:
                    self._held = sink, data + self._read_until_quiet(source)
                    hang_up(source)
                    return
                passed = self._cut_point(direction, len(data))
                with self._lock:
                    self.carried += len(data[:passed])
                self._send(sink, data[:passed])
                if passed is not None:
                    break
        self._flowing[direction].wait()
        if source not in self._vanished:
            hang_up(*{source, sink} - self._abandoned)

    def _send(self, sink, data):
        if self.rate is None:
            return sink.sendall(data)
        step = self.rate // 20
        for first in range(0, len(data), step):
            sink.sendall(piece := data[first : first + step])
            time.sleep(len(piece) / self.rate)

    @staticmethod
    def _read_until_quiet(source):
        data = b""
        source.settimeout(0.2)
        with contextlib.suppress(TimeoutError):
            while more := source.recv(1 << 20):
                data += more
        return data
