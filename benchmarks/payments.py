"""A call that fails as deep down as a real one does, in frames that all differ."""


class GatewayError(Exception):
    pass


def charge_order(order_id, currency):
    return charge_customer(f"cus_{order_id * 7919:09d}", order_id, currency=currency)


def charge_customer(customer, order_id, currency):
    return create_payment_intent({"customer": customer, "order": order_id, "currency": currency})


def create_payment_intent(parameters):
    return call_api("post", "/v1/payment_intents", parameters, idempotent=True)


def call_api(method, path, parameters, idempotent):
    return request_with_retries(method, f"https://pay.example{path}", parameters, tries=idempotent)


def request_with_retries(method, url, parameters, tries):
    return prepare_and_send({"method": method.upper(), "url": url, "json": parameters})


def prepare_and_send(request):
    return send_through_adapter(request, timeout=(3.05, 27), verify=True)


def send_through_adapter(request, timeout, verify):
    return open_url(request["url"], body=request["json"], connect_timeout=timeout[0])


def open_url(url, body, connect_timeout):
    return make_request(url.split("/")[2], body, {"Content-Type": "application/json"})


def make_request(host, body, headers):
    return read_response(host, status=503, request_id=hash(str(body)) % 10**12, body=body)


def read_response(host, status, request_id, body):
    return raise_for_status(status, f"{host} (request req_{request_id}, order {body['order']})")


def raise_for_status(status, where):
    raise GatewayError(f"{status} Server Error: Service Unavailable for {where}")
