"""The image's HEALTHCHECK. It imports none of our code, because it runs twice a minute."""

import http.client
import os
import sys


def main() -> int:
    address = os.environ.get("RECRAWL_METRICS_ADDRESS", "").strip("'\" \r") or "9753"
    if address.lower() == "off":
        return 0
    host, _, port = address.rpartition(":")
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "::1"}.get(host, host.strip("[]"))
    try:
        connection = http.client.HTTPConnection(host, int(port), timeout=4)
        connection.request("GET", "/healthz")
        return 0 if connection.getresponse().status == 200 else 1
    except (OSError, ValueError) as error:
        print(f"no answer from {address}: {error}")
        return 1


if __name__ == "__main__":
    sys.exit(main())
