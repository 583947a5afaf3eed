#!/usr/bin/env bash
# Run a sweep on a one-node Slurm cluster on loopback, requeue its job during training, and compare with a local sweep.
# It needs root, uqbench on the PATH, and: apt-get install slurmctld slurmd slurm-client
set -euo pipefail
work_directory=$(mktemp -d)
cd "$work_directory"
export SLURM_CONF=$work_directory/slurm.conf UQBENCH_CACHE=$work_directory/cache OMP_NUM_THREADS=1
node=$(hostname -s)
cat >slurm.conf <<CONF
ClusterName=check
SlurmctldHost=$node(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthType=auth/munge
AuthInfo=socket=$work_directory/munge.socket,cred_expire=5
SlurmUser=root
StateSaveLocation=$work_directory/state
SlurmdSpoolDir=$work_directory/spool
SlurmctldPidFile=$work_directory/slurmctld.pid
SlurmdPidFile=$work_directory/slurmd.pid
SlurmctldLogFile=$work_directory/slurmctld.log
SlurmdLogFile=$work_directory/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
NodeName=$node NodeAddr=127.0.0.1 CPUs=1
PartitionName=main Nodes=ALL Default=YES State=UP
CONF
mkdir state spool
head -c 128 /dev/urandom >munge.key
chmod 600 munge.key
trap 'kill $(cat "$work_directory"/*.pid)' EXIT
munged --force --key-file munge.key --socket "$work_directory/munge.socket" --pid-file "$work_directory/munged.pid" \
    --log-file "$work_directory/munged.log" --seed-file "$work_directory/munged.seed"
slurmctld
slurmd

sweep_flags=(--model ecg-cnn --uq softmax,mc-dropout --folds 1 --epochs 40 --device cpu)
timeout 400 uqbench sweep "${sweep_flags[@]}" --executor slurm --slurm cpus_per_task=1 --slurm mem=0 --slurm time=00:30:00 --slurm setup=true --out cluster &
sweep_pid=$!
until compgen -G 'cache/networks/.*.resume' >/dev/null; do kill -0 $sweep_pid; sleep 0.2; done
scancel --signal=USR2 "$(squeue -h -o %i)"  # The signal that Slurm sends shortly before the time limit.
wait $sweep_pid
grep -h -i "requeued job" cluster/runs/slurm/*/*
grep -h "from epoch" cluster/runs/slurm/*/*
UQBENCH_CACHE=$work_directory/other uqbench sweep "${sweep_flags[@]}" --out local >/dev/null
diff <(cut -d, -f1-30 cluster/leaderboards/*/leaderboard.csv) <(cut -d, -f1-30 local/leaderboards/*/leaderboard.csv)
echo "The requeued sweep has the same metrics as the local sweep."
