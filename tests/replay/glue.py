"""The code that people write between operators, as templates.

Each makes the list `{new}` from `{hits}`, and perhaps from an earlier list, `{other}`. `{n}` is a length and `{floor}`
a score, both often too lax to bite in the record. `{state}` is an object that outlives the function's variables.
"""

PLAIN = [
    *["{new} = {hits}[:{n}]"] * 6,
    "{new} = {hits}[1:]",
    "{new} = {hits}",
    "{new} = list({hits})",
    "{new} = {hits}.copy()",
    "{new} = [*{hits}]",
    "{new} = copy.deepcopy({hits})",
    "{new} = {hits} + {other}",
    "{new} = {hits}[:{n}] + {other}[:{n}]",
    "{new} = list({hits})\n{new} += {other}",
    "{new} = {hits}\n{new} += {other}",
    "{new} = []\n{new}.extend({hits})\n{new}.extend({other})",
    "{new} = {hits}\n{new}.extend({other})",
    "{new} = {hits}\nlog.debug('%d hits for %s', len({new}), query)",
    "{new} = {hits}\nlog.debug(f'found {{{new}[:3]}}')",
]

NOT_PLAIN = [
    *["{new} = {hits} or {other}"] * 2,
    "{new} = {hits} if len({hits}) >= {few} else {other}",
    "{new} = {hits}\nif len({new}) < {few}:\n    {new} = {new} + {other}",
    "if not {hits}:\n    return {other}\n{new} = {hits}",
    "if not {other}:\n    return []\n{new} = {hits}",
    "if len({hits}) < {few}:\n    return {hits}\n{new} = {hits}",
    "if {hits} and {hits}[0]['score'] < {floor}:\n    return []\n{new} = {hits}",
    "try:\n    log.debug('best: %s', {hits}[0])\n    {new} = {hits}\nexcept IndexError:\n    {new} = {other}",
    "log.debug('best: %s', {hits}[0]['id'])\n{new} = {hits}",
    *["{new} = [hit for hit in {hits} if hit['score'] >= {floor}]"] * 2,
    "{new} = []\nfor hit in {hits}:\n    if hit['score'] < {floor}:\n        break\n    {new}.append(hit)",
    "{new} = list(filter(lambda hit: hit['score'] > {floor}, {hits}))",
    "{new} = confident({hits}, {floor})",
    "{new} = sorted({hits}, key=lambda hit: hit['score'], reverse=True)",
    "{new} = sorted({hits} + {other}, key=lambda hit: -hit['score'])[:{n}]",
    "{new} = {hits}\n{new}.sort(key=lambda hit: -hit['score'])",
    "{new} = {hits}\ntidy({new}, {n})",
    "{new} = do.unique({hits})",
    "{new} = do.unique({hits} + {other})",
    "{new} = list({{hit['id']: hit for hit in {hits}}}.values())",
    "{new} = []\nfor hit in {hits} + {other}:\n    if hit['id'] not in do.ids({new}):\n        {new}.append(hit)",
    "{new} = [hit for hit in {hits} if hit['id'] not in do.ids({other}[{n}:])]",
    "{new} = [dict(hit) for hit in {hits}]",
    "{new} = [{{**hit, 'score': min(hit['score'], 0.75)}} for hit in {hits}]",
    "{new} = {hits}\nfor hit in {new}:\n    hit['score'] = max(hit['score'], {floor})",
    "{new} = {hits}\nalias = {new}\ndel alias[{n}:]",
    "{new} = {hits}\nwhile len({new}) > {n}:\n    {new}.pop()",
    "{new} = {hits}[: len({other}) + {few}]",
    "{new} = {hits}[-{n}:]",
    "{new} = within_budget({hits}, {n} * 7)",
    "{state}.last = {hits}\n{new} = {state}.last[:{n}]",
    "{state}.last = {new} = {hits}\ntidy({state}.last, {n})",
]

HELPERS = {
    "confident": "def confident(hits, floor):\n    return [hit for hit in hits if hit['score'] >= floor]",
    "tidy": "def tidy(hits, most):\n    hits[:] = do.unique(hits)[:most]",
    "within_budget": (
        "def within_budget(hits, tokens):\n    sizes = itertools.accumulate(len(hit['text'].split()) for hit in hits)\n"
        "    return [hit for hit, size in zip(hits, sizes) if size <= tokens]"
    ),
}

CACHED = """key = repr(({key}))
if key not in CACHE:
    CACHE[key] = copy.deepcopy({made})
return copy.deepcopy(CACHE[key])"""

PLAIN_ENDS = ["return {hits}", "return {hits}", "return {hits}[:{n}]"]
OTHER_ENDS = ["return [hit['id'] for hit in {hits}]", "return {{'query': query, 'results': {hits}[:{n}]}}"]
