"""What a job prints of its finished output."""

from pathlib import Path

from lmprep_common.formats.format import Format
from lmprep_common.messages import counted, format_bytes, some_of
from lmprep_common.storage.manifest import Decontamination, Manifest, Packing, Share, Upstream


def summary(manifest: Manifest, folder: Path, format: Format) -> str:
    lines, sizes = [f"folder     {folder}"], {output.name: output.size for output in manifest.outputs}
    for number, stream in enumerate(manifest.streams):
        counts, files = stream.counts, stream.files
        names = ", ".join(files) if len(files) <= 2 else f"{files[0]} ... {files[-1]} ({len(files):,} files)"
        repeated = f", {counts.repeated:,} repeated" * bool(counts.repeated)
        lines.append(f"data       {names or 'none'}, {format_bytes(sum(sizes[name] for name in files))}")
        lines.append(f"documents  {counts.read:,} read{repeated}, {counts.written:,} written{counts.drops()}")
        if counts.text_bytes and ((recipe := manifest.recipes[number]).ftfy or recipe.normalizer):
            means = " and ".join(filter(None, ["ftfy" * recipe.ftfy, recipe.normalizer]))
            was_counted = manifest.inputs[0].format is not None  # not by release 0.1
            changed = f", which changed {counted(counts.cleaned, 'document')}" * was_counted
            lines.append(f"cleaning   {means}{changed}")
        if counts.text_bytes and (check := manifest.recipes[number].decontaminated):
            lines.append(f"checked    {_checked(check)}")
        if counts.noted:
            lines.append(f"counted    {some_of([f'{count:,} {name}' for name, count in counts.noted.items()], 20)}")
        if manifest.tokenizer or format.holds_tokens:
            tokenizer = manifest.tokenizer.name if manifest.tokenizer else "an unknown tokenizer"
            lines.append(f"tokens     {counts.tokens:,} as {stream.dtype}, by {tokenizer}")
            lines += [f"markers    {stream.markers}"] if stream.markers else []
        lines += packing_lines(stream.packing)
        if counts.unknown_tokens:
            lines.append(f"unknown    {counts.unknown_tokens / counts.tokens:.2%} of the tokens")
        if stream.format == format.name and files:
            paths = [folder.absolute() / name for name in files]
            lines.append(f"trainer    {format.trainer_line(paths, format.path_of(paths))}")
    return "\n".join(f"  {line}" for line in [*lines, *mix_lines(manifest.mix), *lineage_lines(manifest.lineage, 5)])


def mix_lines(shares: list[Share]) -> list[str]:
    table, whole = [("source", "available", "asked", "got", "weight", "share", "epochs")], sum(s.weight for s in shares)
    for each in shares:
        tokens = f"{each.available:,}", f"{each.asked:,}", f"{each.got:,}"
        table.append((each.name, *tokens, f"{each.weight / whole:.2%}", f"{each.share:.2%}", f"{each.epochs:.3f}"))
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table]
    return [f"{'mix' * (not number):<11}{line}" for number, line in enumerate(lines) if shares]


def lineage_lines(lineage: list[Upstream], most: int | None = None) -> list[str]:
    lines = []
    for job in lineage[:most]:
        checked = f"; checked {_checked(job.decontaminated)}" if job.decontaminated else ""
        lines.append(f"from       {Path(job.manifest).parent}, by {job.script.name}{job.total().drops()}{checked}")
    return lines + [f"from       {counted(len(lineage) - len(lines), 'more job')}"] * (len(lineage) > len(lines))


def _checked(check: Decontamination) -> str:
    too_short = f", {check.too_short:,} of them too short to match" * bool(check.too_short)
    return f"for {check.ngram} words in a row of {counted(check.items, 'evaluation item')}{too_short}"


def packing_lines(packing: Packing | None) -> list[str]:
    if not packing:
        return []
    size, left_over = packing.rows * packing.length, packing.padding % packing.length
    return [
        f"packed     {packing.rows:,} rows of {packing.length:,}: {packing.padding:,} tokens of padding "
        f"({packing.padding / size:.3%}), {counted(packing.cuts, 'cut')} in documents longer than a row",
        f"           concatenation would give {left_over:,} tokens of padding and "
        f"{counted(packing.concatenation_cuts, 'cut')}",
    ]
