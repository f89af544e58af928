"""The prompts of `speculation.py`, written by a model for it."""

from typing import Any

_INVENTORY = '''def total_value(items):
    """Return the value of all items that are in stock."""
    total = 0
    for item in items:
        if item["count"] > 0:
            total += item["count"] * item["price"]
    return total


def restock(items, minimum):
    """Return the names of the items that must be ordered again."""
    names = []
    for item in items:
        if item["count"] < minimum and not item["discontinued"]:
            names.append(item["name"])
    return sorted(names)
'''
_QUEUE = """class Queue {
  constructor(limit) {
    this.limit = limit;
    this.items = [];
  }

  push(item) {
    if (this.items.length >= this.limit) {
      throw new Error("The queue is full");
    }
    this.items.push(item);
  }

  pop() {
    if (this.items.length === 0) {
      return null;
    }
    return this.items.shift();
  }
}
"""
_SETTINGS = """server:
  host: example.org
  port: 8080
  workers: 4
  timeout_seconds: 30
database:
  name: orders
  user: reporting
  pool_size: 10
  retry_on_failure: true
logging:
  level: warning
  file: /var/log/orders/server.log
  keep_days: 14
"""
_LETTER = (
    "Dear Ms Okafor, thank you for your letter of the third of May. We are sorry that the table arived with "
    "a scratch on its top, and that one of the chairs was missing. Our driver will bring a new table and the "
    "fourth chair on Tuesday morning, and he will take the damaged table away with him. You do not need to "
    "pack it. We have also refunded the delivery charge, which you should recieve within five working days. "
    "If Tuesday does not suit you, please call the shop and we will find another day."
)
_LIGHTHOUSE = (
    "The lighthouse on Skarra Point was built in 1871 after two grain ships were lost on the reef in one "
    "winter. Its tower is made of granite from the quarry at Holm and stands thirty-one metres high. Three "
    "keepers lived there with their families, and a boat brought them coal and flour once a month. The lamp "
    "burned paraffin until 1958, when a cable was laid from the mainland. The last keeper left in 1987, and "
    "the cottages are now used by students who come each spring to count the seabirds."
)
_LIBRARY = (
    "Members of the Eastgate Library may borrow up to twelve books for three weeks. A loan can be renewed "
    "twice, unless another member has reserved the book. Late returns cost ten cents a day, up to five "
    "dollars for each book, and children pay no fines. The study rooms on the second floor can be booked at "
    "the front desk for two hours at a time. The library closes at six on weekdays and at noon on Saturdays."
)

EDITS = [
    f"Rename the variable `total` to `value`, and show the whole code.\n\n```python\n{_INVENTORY}```",
    f"Rename the method `pop` to `take`, and show the whole class.\n\n```javascript\n{_QUEUE}```",
    f"Change the port to 9090, and show the whole file.\n\n```yaml\n{_SETTINGS}```",
    f"Correct the spelling in this text, and change nothing else.\n\n{_LETTER}",
    f"Repeat this text exactly, but replace Skarra with Orsay.\n\n{_LIGHTHOUSE}",
]

_ORDERS = """

def place_order(supplier, names, quantity):
    lines = [{"name": name, "quantity": quantity} for name in names]
    if not lines:
        raise ValueError("There is nothing to order.")
    return {"supplier": supplier, "lines": lines, "status": "open"}


def receive(order, items):
    by_name = {item["name"]: item for item in items}
    for line in order["lines"]:
        by_name[line["name"]]["count"] += line["quantity"]
    order["status"] = "closed"


def discount(items, percent):
    for item in items:
        if item["discontinued"]:
            item["price"] = round(item["price"] * (100 - percent) / 100, 2)


def report(items):
    rows = ["Name".ljust(20) + "Count".rjust(8) + "Price".rjust(10)]
    for item in sorted(items, key=lambda item: item["name"]):
        rows.append(f"{item['name']:<20}{item['count']:>8}{item['price']:>10.2f}")
    return rows
"""

FILE_EDITS = [
    ('Change the status "closed" to "done".', _INVENTORY + _ORDERS),
    ("Rename the function `restock` to `reorder`.", _INVENTORY + _ORDERS),
    ("Change the port to 9090.", _SETTINGS),
]

RETRIEVAL = [
    f"{passage}\n\nAnswer from the text above. {question}"
    for passage, question in [
        (_LIGHTHOUSE, "Why was the lighthouse built, and what is it made of?"),
        (_LIGHTHOUSE, "What are the cottages used for today?"),
        (_LIBRARY, "What happens if I return a book late?"),
        (_LIBRARY, "Summarize the rules for borrowing."),
        (_LETTER, "What will the driver do on Tuesday?"),
    ]
]

CHAT = [
    "Why is the sky blue? Answer in one short paragraph.",
    "I have a job interview tomorrow and I am nervous. Give me brief advice.",
    "What is the difference between a virus and a bacterium? Keep it short.",
    "Write a short note that thanks a neighbour for watering my plants.",
    "Explain to a child how bees make honey.",
    "What should I cook tonight if I only have eggs, rice and an onion?",
]

SHORT_CHAT = [
    form.format(topic)
    for shift in range(4)
    for number, topic in enumerate(
        [
            *("volcanoes", "jazz", "chess", "sleep", "coffee", "the moon", "bicycles", "ancient Rome"),
            *("whales", "inflation", "gardening", "glass", "deserts", "the violin", "vaccines", "maps"),
        ]
    )
    for form in [
        (
            "Tell me one interesting fact about {}.",
            "In two sentences, why do people care about {}?",
            "Write a two-line poem about {}.",
            "Briefly, what is a common mistake about {}?",
        )[(number + shift) % 4]
    ]
]


def _record(**properties: Any) -> dict[str, Any]:
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


_TEXT = {"type": "string", "maxLength": 60}
_COUNT = {"type": "integer", "minimum": 0, "maximum": 9999}
_FLAG = {"type": "boolean"}

RECORDS = [
    (
        "Describe this person in JSON: Maria Lindqvist, 42, is a nurse in Uppsala and has two children.",
        _record(
            first_name=_TEXT, last_name=_TEXT, age=_COUNT, occupation=_TEXT, city=_TEXT, has_children=_FLAG
        ),
    ),
    (
        "Put this order in JSON: Tom Becker wants 3 notebooks, 12 pencils and 1 stapler by express delivery.",
        _record(
            customer_name=_TEXT,
            items={"type": "array", "items": _record(product_name=_TEXT, quantity=_COUNT), "maxItems": 4},
            shipping_method={"enum": ["standard", "express"]},
        ),
    ),
    (
        "Classify this ticket in JSON: I was charged twice for my subscription and I need a refund today.",
        _record(
            category={"enum": ["billing", "technical", "account"]},
            priority={"enum": ["low", "medium", "high"]},
            refund_requested=_FLAG,
            short_summary=_TEXT,
        ),
    ),
    (
        f"{_LIGHTHOUSE}\n\nGive the facts about the lighthouse in JSON.",
        _record(name=_TEXT, year_built=_COUNT, height_in_metres=_COUNT, material=_TEXT, is_staffed=_FLAG),
    ),
    (
        "Invent three books for a library catalogue, in JSON.",
        {
            "type": "array",
            "items": _record(title=_TEXT, author=_TEXT, publication_year=_COUNT, is_available=_FLAG),
            "minItems": 3,
            "maxItems": 3,
        },
    ),
]
