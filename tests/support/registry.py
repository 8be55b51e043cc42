"""The few routes of Schema Registry that confluent-kafka's serializers and deserializers use, on loopback."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import SerializationContext

ORDER = {
    "type": "record",
    "namespace": "shop",
    "name": "Order",
    "fields": [
        {"name": "user", "type": ["null", "string"]},
        {"name": "guest", "type": "string"},
        {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "total", "type": "double"},
    ],
}


def avro_order(registry, guest, time_ms, total):
    client, by_topic = SchemaRegistryClient({"url": registry.url}), {"subject.name.strategy.type": "TOPIC"}
    order = {"user": None, "guest": guest, "at": time_ms, "total": total}
    return AvroSerializer(client, json.dumps(ORDER), conf=by_topic)(order, SerializationContext("t", "value"))


class MockRegistry:
    """While `fault` is an HTTP status it answers everything with that, and while it is 0 it hangs up."""

    def __init__(self):
        self.schemas, self.fault = [], None
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if registry.fault != 0:
                    status, answer = registry.answer(list(map(unquote, urlsplit(self.path).path.split("/")[1:])), body)
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write(json.dumps(answer).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def answer(self, path, body):
        if self.fault:
            return self.fault, {"error_code": self.fault, "message": "not now"}
        match path:
            case ["subjects", subject, *_] if body:
                given = json.loads(body)
                same = [
                    each for each in self.schemas if (each["subject"], each["schema"]) == (subject, given["schema"])
                ]
                if not same:
                    version = 1 + sum(each["subject"] == subject for each in self.schemas)
                    names = {"id": len(self.schemas) + 1, "guid": str(uuid.uuid4())}
                    self.schemas.append(given | names | {"subject": subject, "version": version})
                found = same or self.schemas[-1:]
            case ["subjects", subject, "versions", version]:
                found = [each for each in self.schemas if (each["subject"], each["version"]) == (subject, int(version))]
            case ["schemas", _, name]:
                found = [each for each in self.schemas if name in (str(each["id"]), each["guid"])]
            case _:
                return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}
        return (200, found[0]) if found else (404, {"error_code": 40403, "message": "Schema not found"})

    def close(self):
        self._server.shutdown()
        self._server.server_close()
