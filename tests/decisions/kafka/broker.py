"""librdkafka's mock broker, which speaks the real protocol on loopback, and a relay to put before it."""

import json
import select
import socket
import socketserver
import threading
import time
from contextlib import suppress
from ctypes import CDLL, c_char_p, c_size_t, c_void_p

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition, cimpl

PARTITIONS = 4
PRODUCE, FETCH = 0, 1  # Kafka's numbers for these requests


def _librdkafka():
    """The copy that confluent_kafka has loaded, whose Python side cannot make the mock fail."""
    library = CDLL(cimpl.__file__)
    library.rd_kafka_new.restype = library.rd_kafka_mock_cluster_new.restype = c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = c_char_p
    return library


class Broker:
    """Lives in the network namespace of the thread that makes it."""

    def __init__(self):
        self._library = library = _librdkafka()
        self._handle = c_void_p(library.rd_kafka_new(0, None, None, 0))
        library.rd_kafka_set_log_level(self._handle, 0)
        self._cluster = c_void_p(library.rd_kafka_mock_cluster_new(self._handle, 1))
        address = library.rd_kafka_mock_cluster_bootstraps(self._cluster).decode()
        self.port = int(address.rpartition(":")[2])
        self.rules = f'[kafka]\nbrokers = ["127.0.0.1:{self.port}"]\n'
        self._producer = Producer({"bootstrap.servers": address, "log_level": 0, "linger.ms": 0})
        for topic in ("inline_decisions", "banjax_command_topic", "banjax_report_topic"):
            self._producer.list_topics(topic, timeout=30)

    def __del__(self):
        self._library.rd_kafka_mock_cluster_destroy(self._cluster)
        self._library.rd_kafka_destroy(self._handle)

    def spoil(self, topic, error):
        """Describe the topic with this error, or with 0 as it is."""
        self._library.rd_kafka_mock_topic_set_error(self._cluster, topic.encode(), error)

    def refuse(self, request, error, times):
        self._library.rd_kafka_mock_push_request_errors(
            self._cluster, request, c_size_t(times), *[error] * times
        )

    def stop_refusing(self, request):
        self._library.rd_kafka_mock_clear_request_errors(self._cluster, request)

    def send(self, topic, *messages, age=0, partition=0):
        for message in messages:
            payload = json.dumps(message) if isinstance(message, dict) else message
            self._producer.produce(
                topic, payload, partition=partition, timestamp=int((time.time() - age) * 1000)
            )
        assert self._producer.flush(30) == 0

    def command(self, *messages, **options):
        self.send("banjax_command_topic", *messages, **options)

    def read(self, topic):
        return [json.loads(message.value()) for message in self.messages(topic)]

    def messages(self, topic):
        """Every message that the topic holds."""
        settings = {"group.id": "test", "enable.partition.eof": True, "enable.auto.commit": False}
        consumer = Consumer(
            settings | {"bootstrap.servers": f"127.0.0.1:{self.port}", "fetch.wait.max.ms": 10}
        )
        consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in range(PARTITIONS)])
        messages, ends = [], 0
        while ends < PARTITIONS:
            message = consumer.poll(30)
            ends += bool(message.error())
            messages += [] if message.error() else [message]
        consumer.close()
        return messages


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to `connect()`, while it is up. With `tls`, it takes them over TLS."""

    daemon_threads = True

    def __init__(self, connect, port=0, tls=None):
        super().__init__(("127.0.0.1", port), None)
        self.port = self.server_address[1]
        self._connect, self._tls, self._open, self.up = connect, tls, [], True
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def cut(self):
        self.up = False
        for connection in self._open:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def finish_request(self, near, _):
        if self.up:
            with suppress(OSError), self._connect() as far:
                near = self._tls.wrap_socket(near, server_side=True) if self._tls else near
                self._open += [near, far]
                self._pass_on(near, far)

    def _pass_on(self, near, far):
        while self.up:
            for ready in select.select([near, far], [], [], 1)[0]:
                if not (data := ready.recv(1 << 16)):
                    return
                (far if ready is near else near).sendall(data)

    def __exit__(self, *_):
        self.shutdown()
        self.cut()
        self.server_close()
