"""A program for the tests. It is in a module of its own, since workers import it."""

from mmproc.batch.programs import Ask, Program, Result
from mmproc.batch.rows.requests import parse_row
from tests.batch.helpers import text_of


class Echo(Program):
    """Asks a row's prompt as often as its `times` says, and then once about the last answer."""

    digested = "echo"

    def turn(self, preparer, row, state, answers):
        def ask(prompt):
            return preparer.prepare(parse_row({"prompt": prompt, "image": row["image"]}))

        texts = [text_of({"response": {"body": answer}}) for answer in answers]
        if state is None:
            return Ask([ask(row["prompt"]) for _ in range(row["times"])], state=[])
        if texts and not state:
            return Ask([ask(f"Again: {texts[-1]}")], state=texts)
        return Result([answer["choices"][0] for answer in answers], {"texts": state + texts})
