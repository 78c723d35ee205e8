# @package _global_
# The small sample that ships with lmprep. Each script's own YAML names the file.
{}
