#!/bin/sh
# What each container in docker-compose.yml runs: compose.sh setup | server | client
set -euf

# Client N's credential opens to the group FIRST_GROUP + N alone.
FIRST_GROUP=20000
# Docker hands its web proxy to every container, and the server is not behind it.
export no_grpc_proxy=server

case $DATASET in /*) own_dataset=$DATASET ;; *) own_dataset= ;; esac
# Nobody attacks the user's own data unless asked to.
if [ -n "$SITES$own_dataset" ] && [ -z "$BYZANTINE" ]; then ATTACK=${ATTACK:-none}; fi
ATTACK=${ATTACK:-ipm:epsilon=100}
BYZANTINE=${BYZANTINE:-$((CLIENTS / 4))}

refuse() { echo "hedgerow: $*" >&2; exit 2; }
as_owner() { setpriv --reuid "$OWNER" --regid "$OWNER" --clear-groups "$@"; }
sites() { ls -v /sites | grep -vx schema.json; }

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
    if [ -n "$SITES" ]; then
        count=$(sites | wc -l)
        [ "$count" = "$CLIENTS" ] || refuse "$SITES holds the data of $count clients, so set HEDGEROW_CLIENTS=$count"
        [ -e /sites/schema.json ] || refuse "$SITES has no schema.json; make one with \`hedgerow schema\`"
    fi

    hedgerow enroll /credentials --clients "$CLIENTS"
    for id in $(seq 0 $((CLIENTS - 1))); do
        [ -e "/credentials/client-$id" ] || hedgerow enroll /credentials --add "$id"
        chown -R "$OWNER" "/credentials/client-$id"
        chown "0:$((FIRST_GROUP + id))" "/credentials/client-$id" && chmod 770 "/credentials/client-$id"
    done
    chown -R "$OWNER" /credentials/server /credentials/authority
    chmod 755 /credentials

    if [ -n "$SITES" ]; then
        dataset=sites
        install -m 644 /sites/schema.json /credentials/server/
        contents=$(sites; cat /sites/schema.json)
    else
        # A new data folder is handed over; the user's own stays as it is.
        [ -n "$(ls -A /data)" ] || chown "$OWNER" /data
        dataset=${DATASET:-$(preset_dataset)}
        [ -n "$own_dataset" ] || as_owner hedgerow data "$dataset"
    fi

    # The same settings resume an unfinished run, and start a new one beside a finished one.
    words=$(echo "$dataset $STRATEGY $ATTACK" | tr -cs 'A-Za-z0-9.' - | sed 's/^-//')
    settings="$PRESET $BYZANTINE $ROUNDS $OPTIONS$MODEL${contents:-}"
    [ "$CLIENTS" = 20 ] || settings="$settings $CLIENTS"
    name=$words$(echo "$settings" | cksum | cut -d' ' -f1)
    number=1
    while [ -e "/results/$name-$number/summary.json" ]; do number=$((number + 1)); done
    install -d -o "$OWNER" "/results/$name-$number"
    echo "/results/$name-$number" >/credentials/server/run
    ;;
server)
    # In an experiment the server knows who attacks, so with no attack it may assume f = 0, as `hedgerow run` does.
    [ -n "$SITES" ] || case "$ATTACK: $OPTIONS" in none:*[\ =]f=*) ;; none:*) OPTIONS="$OPTIONS --set f=0" ;; esac
    # OPTIONS is split into words on purpose.
    exec hedgerow server ${PRESET:+"$PRESET"} --address 0.0.0.0:9092 --credentials /credential \
        --out "$(cat /credential/run)" --resume --clients "$CLIENTS" --attack "$ATTACK" --byzantine "$BYZANTINE" \
        ${SITES:+--schema /credential/schema.json} ${DATASET:+--dataset "$DATASET"} ${MODEL:+--set "model=$MODEL"} \
        ${STRATEGY:+--strategy "$STRATEGY"} ${ROUNDS:+--rounds "$ROUNDS"} $OPTIONS
    ;;
client)
    # The replicas are all alike, so each takes the first id whose folder no other has locked. The lock ends with it.
    id=0
    while exec 9<"/credentials/client-$id" && ! flock --nonblock 9; do
        id=$((id + 1))
        [ "$id" -lt "$CLIENTS" ] || refuse "all $CLIENTS ids are taken; set HEDGEROW_CLIENTS to start more clients"
    done
    data=${SITES:+/sites/$(sites | sed -n "$((id + 1))p")}
    exec setpriv --reuid "$OWNER" --regid "$OWNER" --groups $((FIRST_GROUP + id)) \
        hedgerow client --server server:9092 --credential "/credentials/client-$id" --threads 1 \
        --attack "$ATTACK" --byzantine "$BYZANTINE" ${data:+--data "$data"} ${own_dataset:+--dataset "$own_dataset"} \
        ${MODEL:+--model "$MODEL"}
    ;;
esac
