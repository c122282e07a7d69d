#!/bin/sh
# What each container in docker-compose.yml runs: compose.sh setup | server | client
set -euf

preset_dataset() {
    python -c 'import sys
from hedgerow.common.errors import InputError
from hedgerow.experiment.config import Config
from hedgerow.experiment.sources import read_source
try:
    print(Config.of(read_source(sys.argv[1]) if sys.argv[1] else {}).dataset)
except InputError as error:
    sys.exit(f"hedgerow: {error}")' "$PRESET"
}

case $1 in
setup)
    hedgerow enroll /credentials --clients 20
    chown -R "$OWNER" /credentials

    # A new data folder is handed over; the user's own stays as it is.
    [ -n "$(ls -A /data)" ] || chown "$OWNER" /data
    dataset=${DATASET:-$(preset_dataset)}
    setpriv --reuid "$OWNER" --regid "$OWNER" --clear-groups hedgerow data "$dataset"

    # The same settings resume an unfinished run, and start a new one beside a finished one.
    words=$(echo "$dataset $STRATEGY $ATTACK" | tr -cs 'A-Za-z0-9.' -)
    name=$words$(echo "$PRESET $BYZANTINE $ROUNDS $OPTIONS" | cksum | cut -d' ' -f1)
    number=1
    while [ -e "/results/$name-$number/summary.json" ]; do number=$((number + 1)); done
    install -d -o "$OWNER" "/results/$name-$number"
    echo "/results/$name-$number" >/credentials/server/run
    ;;
server)
    # This server knows the whole experiment, so with no attack it may assume f = 0, as `hedgerow run` does.
    case "$ATTACK: $OPTIONS" in none:*[\ =]f=*) ;; none:*) OPTIONS="$OPTIONS --set f=0" ;; esac
    # OPTIONS is split into words on purpose.
    exec hedgerow server ${PRESET:+"$PRESET"} --address 0.0.0.0:9092 --credentials /credential \
        --out "$(cat /credential/run)" --resume --attack "$ATTACK" --byzantine "$BYZANTINE" \
        ${DATASET:+--dataset "$DATASET"} ${STRATEGY:+--strategy "$STRATEGY"} ${ROUNDS:+--rounds "$ROUNDS"} $OPTIONS
    ;;
client)
    exec hedgerow client --server server:9092 --credential /credential --threads 1 \
        --attack "$ATTACK" --byzantine "$BYZANTINE"
    ;;
esac
