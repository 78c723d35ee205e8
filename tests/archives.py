"""Archives as the corpora ship them."""

import io
import lzma
import tarfile


def tar_of(members, **options):
    """`members` maps names to bytes, to None for a folder, or to another name for a hard link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", **options) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.LNKTYPE, content
                archive.addfile(member)
                continue
            member.type, member.size = (tarfile.DIRTYPE, 0) if content is None else (tarfile.REGTYPE, len(content))
            archive.addfile(member, io.BytesIO(content or b""))
    return buffer.getvalue()


def shard_of(articles, preset=0):
    members = {f"{number:07d}.txt": text.encode() for number, text in enumerate(articles)}
    return lzma.compress(tar_of(members, format=tarfile.GNU_FORMAT), preset=preset)
