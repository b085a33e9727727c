"""Queues with misleading names, and the cron lines that reset them, drawn at random."""

import random
import shlex
from dataclasses import dataclass

SECRET = "s3cret-Word"
TABLES = ("urls", "pages", "webhook_jobs", "crawl_queue", "frontier")
COLUMNS = ("visited", "status", "state", "phase", "fetch_status")
WORDS = ("pending", "done", "failed", "skipped", "NEW", "ERROR", "retry later", "claimed")
CONDITIONS = (
    "tries < 4",
    "tries BETWEEN 1 AND 5",
    "(tries = 0 OR note IS NULL)",
    "url LIKE '%a.example%'",
    "note <> 'it''s; AND so'",
    "NOT tries IN (2, 3)",
    "CASE WHEN tries > 1 AND id > 9 THEN 1 ELSE 0 END = 1",
    "tries IN (SELECT n FROM numbers)",
)
ASSIGNMENTS = ("tries = 0", "tries = tries + 1", "note = NULL", "note = COALESCE(note, 'again, WHERE')")
_ESCAPED = str.maketrans({'"': r"\"", "\n": r"\n"})
PROGRAMS = {  # each file's text, given the statement
    "reset.js": lambda sql: (
        f"const db = connect({{password: '{SECRET}'}}); // UPDATE urls SET visited = 9\n"
        f"const quote = /['\"]/;\nconst [result] = await db.query(`\n  {sql}\n`);\nconsole.log(`${{result}} rows`);\n"
    ),
    "retry.mjs": lambda sql: f'const pw = "{SECRET}"\nconst sql = "{sql.translate(_ESCAPED)}"\nawait db.run(sql)\n',
    "reset.py": lambda sql: (
        f'"""Update the queue, and set things right."""\nPASSWORD = "{SECRET}"\n'
        f'cursor.execute(\n    """\n    {sql}\n    """\n)\nprint(f"{{cursor.rowcount}} rows")\n'
    ),
    "pieces.py": lambda sql: (
        f"connect(password={SECRET!r}).execute(\n"
        + "".join(f"    {f'{line} '!r}\n" for line in sql.split("\n"))
        + ")\n"
    ),
    "reset.php": lambda sql: (
        f"<?php\n$db = new PDO($dsn, 'me', '{SECRET}');\n$n = $db->exec(\"{sql}\");\necho \"$n\";\n"
    ),
    "here.php": lambda sql: f"<?php\n$pw = '{SECRET}';\n$sql = <<<SQL\n{sql}\nSQL;\n$db->exec($sql);\n",
    "reset.sh": lambda sql: (
        f"#!/bin/sh\nset -e\n# It's nightly.\nPW={SECRET}\nclient -p$PW <<EOF >> log\n{sql};\nEOF\n"
    ),
    "nightly": lambda sql: f'#!/bin/bash\nSQL="{sql}"\nclient --password={SECRET} \\\n  -e "$SQL"\n',
    "counted.sh": lambda sql: (
        f'export SQL="{sql}"\necho "Running: $SQL"\nN=$(client -e "$SQL; SELECT ROW_COUNT()")\n'
        f"AUTH=({SECRET})\nif true; then $NOTIFY --token {SECRET}; fi\n"
    ),
    "retry.sql": lambda sql: f"-- The password is {SECRET}.\nBEGIN;\n{sql}; /* {SECRET} */\nCOMMIT;\n",
}
# These add a condition when they run, so that the text alone would give a wider reset.
BUILT = {
    "plus.js": lambda sql: f"db.query(`{sql}` + filter, '{SECRET}')\n",
    "later.js": lambda sql: f"let sql = `{sql}`\nsql += process.argv[2]\n",
    "filled.js": lambda sql: f"db.query(`{sql} AND tries < ${{most}}`)\n",
    "joined.js": lambda sql: f"db.query([`{sql}`, 'AND tries < 2'].join(' '))\n",
    "bound.py": lambda sql: f'cursor.execute("""{sql} AND tries < %s""", [2])\n',
    "filled.py": lambda sql: f'cursor.execute(f"""{sql} {{more}}""")\n',
    "dot.php": lambda sql: f'<?php $db->exec("{sql}" . $more);\n',
    "filled.php": lambda sql: f'<?php $db->exec("{sql} $more");\n',
    "inside.php": lambda sql: f'<?php $sql = "{sql}"; $db->exec("$sql AND tries < 2");\n',
    "bracketed.py": lambda sql: f'sql = ("""{sql}""")\nsql += more()\n',
    "typed.py": lambda sql: f'sql: str = """{sql}"""\nsql += more()\n',
    "property.js": lambda sql: f"const Q = {{reset: `{sql}`}}\ndb.exec(Q.reset + more)\n",
    "builder.js": lambda sql: "knex('urls').where('tries', '<', 2).update({visited: 0})\n",
    "added.sh": lambda sql: f'SQL="{sql}"\nSQL+=$1\nclient -e "$SQL"\n',
    "echoed.sh": lambda sql: f'{{\necho "{sql}"\necho "and tries < 2;"\n}} | client\n',
    "filled.sh": lambda sql: f'client -e "{sql} $1"\n',
}


@dataclass(frozen=True)
class OldSetup:
    table: str
    update: str
    line: str
    is_built: bool


def draw(seed, crawl, folder):
    """Create the tables, and any file that the line runs."""
    chance = random.Random(seed)
    table, decoy = chance.sample(TABLES, 2)
    column, other = chance.sample(COLUMNS, 2)
    values = chance.sample(WORDS, 5) if chance.random() < 0.6 else chance.sample(range(-2, 4), 5)
    kind = "VARCHAR(20)" if isinstance(values[0], str) else "INT"
    crawl.sql("CREATE TABLE numbers (n INT)", "INSERT INTO numbers VALUES (1), (4)")
    for name in (table, decoy):
        columns = f"id INT PRIMARY KEY, url VARCHAR(99), {column} {kind}, {other} {kind}, tries INT, note VARCHAR(40)"
        crawl.sql(f"CREATE TABLE {name} ({columns})")
        notes, urls = [None, "x", "it's; AND so"], ["https://a.example/", "https://b.example/"]
        rows = [
            (n, chance.choice(urls), *chance.choices([*values, None], k=2), chance.randrange(7), chance.choice(notes))
            for n in range(60)
        ]
        crawl.insert(name, f"id url {column} {other} tries note", rows)

    update = _draw_update(chance, table, column, other, [repr(value) for value in values])
    is_built = chance.random() < 0.08
    name, write = chance.choice(list((BUILT if is_built else PROGRAMS).items()))
    if not is_built and chance.random() < 0.3:
        return OldSetup(table, update, _clients_line(chance, " ".join(update.split("\n"))), is_built)
    (folder / name).write_text(write(update))
    runs = "client -q <" if name.endswith(".sql") else chance.choice(["", "flock -n lock ", "/usr/bin/env "])
    place = chance.choice([f"cd {folder} && {runs} ./{name}", f"{runs} {folder / name}"])
    return OldSetup(table, update, f"{place} >> reset.log 2>&1", is_built)


def _draw_update(chance, table, column, other, values):
    pending, first, second, *_ = values
    tests = [f"{column} = {first}", f"{column} IN ({first}, {second})", f"({column}={first} OR {column} IS NULL)"]
    conditions = [chance.choice(tests), *chance.sample([*CONDITIONS, f"{other} = {second}"], chance.randrange(3))]
    assignments = [
        f"{column} = {pending}",
        *chance.sample([*ASSIGNMENTS[:: chance.choice([2, -2])]], chance.randrange(3)),
    ]
    assignments += [f"{other} = {first}"] * (chance.random() < 0.2)
    chance.shuffle(conditions)
    chance.shuffle(assignments)
    update, assign, where = chance.choice([("UPDATE", "SET", "WHERE"), ("update", "set", "where")])
    clauses = [f"{update} {table}", f"{assign} {', '.join(assignments)}", f"{where} {' AND '.join(conditions)}"]
    return chance.choice([" ", "\n"]).join(clauses)


def _clients_line(chance, sql):
    forms = [
        f'mysql -p{SECRET} crawler -e "{sql}"',
        f"PGPASSWORD={SECRET} psql -d crawler --command={shlex.quote(sql)} > /dev/null",
        f'echo "{sql};" | sqlite3 crawl.db',
        f"sh -c {shlex.quote(f'mysql -p{SECRET} -e {shlex.quote(sql)}')}",
    ]
    return chance.choice(forms).replace("%", r"\%")
