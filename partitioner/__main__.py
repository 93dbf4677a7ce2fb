from partitioner.cli import app

app(prog_name="partitioner")
