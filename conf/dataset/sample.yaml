# @package _global_
# The small sample that ships with lmprep. Each script's default for `input` names the file.
{}
