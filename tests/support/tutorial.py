"""Follow docs/tutorial.md as a reader would: save its files, type its commands, and compare what they print."""

import re
import shlex
import shutil
import subprocess

from support import ROOT, as_yaml, unavailable


def blocks_of(page):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.S)


def without_numbers(text):
    """Scores differ a little between processors, and columns move with them."""
    return " ".join(re.sub(r"[+-]?\d[\d.,]*(e[+-]\d+)?", "#", text).split())


def assert_shown(shown, printed):
    for line in shown.splitlines():
        assert without_numbers(line.removesuffix("...")) in without_numbers(printed), f"{line}\n\n{printed}"


def assert_compiles(block, folder):
    pdflatex = shutil.which("pdflatex") or unavailable("needs pdflatex on PATH")
    article = f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{block}\\end{{document}}"
    (folder / "paper.tex").write_text(article)
    done = subprocess.run([pdflatex, "-halt-on-error", "paper.tex"], cwd=folder, input=b"", capture_output=True)
    assert done.returncode == 0 and b"Overfull" not in done.stdout, done.stdout


def save(block, folder):
    """A block names its file in its first line."""
    name, is_added, content = re.fullmatch(r"# (\S+?)(, at its end)?\n(.*)", block, re.S).groups()
    with (folder / name).open("a" if is_added else "w") as file:
        file.write(content)


def follow(folder, environment, site=None):
    """With no `site` to stand for the reader's cluster, it takes the page's way for a laptop."""
    printed = ""
    for language, block in blocks_of("docs/tutorial.md"):
        if language == "text":
            assert_shown(block, printed)
        elif language == "latex":
            assert_compiles(block, folder)
        elif block.startswith("# profiles/site.yaml"):
            save(f"# profiles/site.yaml\n{as_yaml(site)}" if site else block, folder)
        elif language != "sh":
            save(block, folder)
        else:
            printed = ""
            for line in block.splitlines():
                words = shlex.split(line if site else line.replace("--profile slurm", "--cores 2"), comments=True)
                if words[0] == "cd":
                    folder /= words[1]
                elif site or words != ["heldout", "doctor"]:
                    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
                    assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
                    print(f"$ {line}\n{done.stdout}")
                    printed += done.stdout
