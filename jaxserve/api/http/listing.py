"""OpenAI's lists, a page at a time."""

import reprlib
from collections.abc import Sequence

from jaxserve.api.http.exchange import Call, Json
from jaxserve.api.http.fields import Fields, integer_text

PAGE_ITEMS, MAX_PAGE_ITEMS = 20, 100


def query_of(call: Call) -> Fields:
    query = Fields({key: value for key, value in call.request.query_params.items() if value})
    query.ignore("include", "include[]", "api-version")  # what is stored has all that it was made with
    return query


def page(query: Fields, oldest_first: Sequence[Json], whose: str) -> Json:
    """It reads the rest of the query."""
    limit = query.take("limit", integer_text, 1, MAX_PAGE_ITEMS, default=PAGE_ITEMS)
    listed = oldest_first[::-1] if query.one_of("order", "desc", "asc") == "desc" else oldest_first
    after, before = query.name("after"), query.name("before")
    query.finish()
    places = {item["id"]: index for index, item in enumerate(listed)}  # a repeated id counts at its last place
    for name, given in (("after", after), ("before", before)):
        if given and given not in places:
            raise query.refusal(name, f"is {reprlib.repr(given)}, which is not among {whose}")
    rest = listed[places[after] + 1 if after else 0 : places[before] if before else None]
    return listing(rest[-limit:] if before and not after else rest[:limit], len(rest) > limit)


def listing(data: Sequence[Json], has_more: bool = False) -> Json:
    ends = {"first_id": data[0]["id"] if data else "", "last_id": data[-1]["id"] if data else ""}
    return {"object": "list", "data": data, **ends, "has_more": has_more}
