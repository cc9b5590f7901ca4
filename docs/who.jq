# Names the user behind each session in hangup's audit log. audit.md has the command.
# Input: hangup's lines. $apiserver: the apiserver's audit events. $caller: its name at the kubelet.

def seconds: (.[:19] + "Z" | fromdate) + ("0" + .[19:-1] | tonumber);
def parameter($name): [.requestURI | scan("[?&]\($name)=([^&]*)")[0]][0];

# A request fits if it reached the apiserver up to 10 s earlier. The clocks may differ by 1 s.
def fits($line):
  .objectRef.namespace == $line.namespace
  and .objectRef.name == $line.pod
  and .objectRef.subresource == $line.kind
  and (($line.time | seconds) - (.requestReceivedTimestamp | seconds) | -1 <= . and . <= 10)
  and (parameter("container") // $line.container) == $line.container
  # An apiserver that translates WebSocket passes on none of the user's headers.
  and ($line.via != "relay" or (.sourceIPs[-1] == $line.claimed_address
    and (.userAgent // "")[:200] == ($line.claimed_user_agent // "")[:200]));

# The apiserver logs a request at several stages, and only a later one shows a refusal.
($apiserver | map(select(.objectRef.resource == "pods" and .objectRef.subresource)) | group_by(.auditID, .requestReceivedTimestamp)
  | map(select(all((.responseStatus.code // 101) < 400)) | last)) as $requests
| inputs
| select(.event == "open") as $line
| [$requests[] | select($line.caller == $caller and fits($line))] as $found
| {
    id, time, namespace, pod, caller,
    match: (if $line.caller != $caller then "direct" else ["none", "one"][$found | length] // "ambiguous" end),
    requests: $found | map({user: .user.username, as: .impersonatedUser.username, auditID})
  }
