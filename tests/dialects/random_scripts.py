"""Seeded random scripts whose every value the shell reader must know.

They hold only assignments, control flow and `launch`, and nothing that could match a file.
"""

import random

#: The variables and the function that the statements use. `U` stays unset.
PREAMBLE = 'A="x  y"; B=b.tar.gz; E=; N=7; M=-2; L=(p "q r" ""); show() { launch "$#" "$@" "${1:-none}"; }\n'
MAX_DEPTH = 2
OPERATORS = ["+", "-", "*", "<", "==", "&&", "||", "&", "|"]
EDITS = ["%.*", "%%.*", "#*.", "##*.", "/a/Z", "//[a-x]/_", ":1", ":1:2", ": -2", "^^", ",,", "/#b/c"]
LIST_PARAMETERS = ["L[@]", "L[*]", "L[1]", "L[N-7]", "#L[@]", "L[@]:1", "@", "*", "1", "2", "@:2"]
LITERALS = ["--lr=1e-4", "'$A b'", "\\ ", "a#", "$'t\\x41'"]


class ScriptGenerator:
    """Each method returns a random piece of bash of the kind that it is named for."""

    def __init__(self, seed):
        generator = random.Random(seed)
        self.pick = generator.choice
        self.between = generator.randint

    def number(self, depth=0):
        if depth > MAX_DEPTH or self.between(0, 2) == 0:
            return self.pick(["N", "$N", "M", "${#L[@]}", "$#", "010", "0x1f", str(self.between(0, 40))])

        left = self.number(depth + 1)
        right = self.number(depth + 1)
        operator = self.pick(OPERATORS)
        forms = [
            f"{left} {operator} {right}",
            f"({left}{operator}{right})",
            f"{left}/{self.between(1, 5)}",
            f"{left} % 3",
            f"-({left})",
            f"({left} ? {right} : 2 ** 3)",
        ]
        return self.pick(forms)

    def expansion(self):
        name = self.pick("ABEN")
        with_defaults = []
        for operator in (":-", "-", ":+", "+"):
            for default in ("d e", "$N", '"f g"'):
                with_defaults.append(self.pick("ABEU") + operator + default)

        edited = name + self.pick(EDITS)
        with_default = self.pick(with_defaults)
        of_list = self.pick([*LIST_PARAMETERS, f"#{name}"])
        braced = "${" + self.pick([name, edited, with_default, of_list]) + "}"
        return self.pick([braced, braced, braced, f"${name}/", f"$(({self.number()}))"])

    def word_part(self):
        inside_quotes = ""
        for _ in range(self.between(0, 3)):
            inside_quotes += self.pick([self.expansion(), " ", "w", "\\\n", '\\"', "'"])
        quoted = f'"{inside_quotes}"'
        return self.pick([self.expansion(), quoted, quoted, *LITERALS])

    def word(self):
        return "".join(self.word_part() for _ in range(self.between(1, 2)))

    def words(self):
        separator = self.pick([" ", " \\\n  "])
        return separator.join(self.word() for _ in range(self.between(1, 4)))

    def condition(self):
        conditions = [
            f'[ "${self.pick("ABE")}" = "x  y" ]',
            f"[ $N -gt {self.between(0, 9)} ]",
            "[[ -z $E && $B == *.gz ]]",
            f"(({self.number()}))",
            '[ -n "$U" ]',
            '! test "$1" != one',
            "true",
            '[[ $A != "x"* || $N -lt 3 ]]',
        ]
        return self.pick(conditions)

    def statement(self, depth=0):
        def inner():
            if depth < MAX_DEPTH:
                return self.statement(depth + 1)
            return f"launch {self.words()}"

        # The forms are functions, so that only the chosen one recurses.
        forms = [
            lambda: f"launch {self.words()} # note \\",
            lambda: f"launch {self.words()} 2>&1",
            lambda: f"{self.pick(['', 'export '])}{self.pick('ABE')}{self.pick(['=', '+='])}{self.word()}",
            lambda: f"N=$((({self.number()}) % 50))",
            lambda: f"L{self.pick(['=', '+='])}(\n{self.words()} # 'note\n)",
            lambda: f"if {self.condition()}; then\n{inner()}\nelif {self.condition()}\nthen :\nelse {inner()}\nfi",
            lambda: f"{self.condition()} && {{ launch yes; true; }} || launch no",
            lambda: f"for v in {self.word()} {{1..2}}; do launch $v\n{inner()}\ndone",
            lambda: f"for ((i{depth} = 0; i{depth} < 2; i{depth}++)); do\n{inner()}\ndone",
            lambda: f'case "$B" in\n x|*.gz) {inner()}\n;;\n *) launch other;;\nesac',
            lambda: f"show {self.words()}",
            lambda: f"f{depth}() {{ local A=in\n{inner()}\n}}; f{depth} z",
            lambda: f"( B=sub\n{inner()}\n)",
            lambda: "shift",
        ]
        return self.pick(forms)()
