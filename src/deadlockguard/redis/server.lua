-- Everything that must be atomic in Redis. It keeps state and holds no policy: the workers decide
-- ranks, deadlocks and victims. Times are the server's, in milliseconds.
--
--   server               hash    this life of the server: run, began, opens, the last token
--   lock:NAME            zset    its holders' tickets, "worker/serial/permits", by expiry
--   holder:TICKET        string  who holds by that ticket, from its first renewal on
--   void:TICKET          string  marks a ticket that was released without being held
--   queue:NAME           zset    the workers that wait for it, first served first
--   wants:WORKER:NAME    string  that worker's highest priority; its place lapses with this key
--   blocked              zset    the workers that have a graph, by expiry
--   graph:WORKER         string  that worker's part of the wait-for graph
--   victim:WAIT          string  marks a wait that has just been failed
--   workers              zset    the workers, by their last heartbeat
--   worker:WORKER        string  that heartbeat
--   incidents            stream
--   to:WORKER            channel

local call, prefix = redis.call, ARGV[1] .. ':'
local time = call('TIME')
local micros = time[1] * 1000000 + time[2]
local now = math.floor(micros / 1000)

local PLACE, GRAPH, VOID, REMEMBERED, DAY = 1000, 3000, 60000, 3600000, 86400000
local MOST_INCIDENTS = 1000
local server = prefix .. 'server'

-- Lua would write a large number with an exponent.
local function whole(number)
  return string.format('%.0f', number)
end

-- The key must outlive its longest lease, and workers may differ in theirs.
local function keep(key, life)
  if call('PTTL', key) < tonumber(life) then call('PEXPIRE', key, life) end
end

local function holders(name)
  return call('ZRANGEBYSCORE', prefix .. 'lock:' .. name, '(' .. whole(now), '+inf')
end

local function holds(name, ticket)
  return (tonumber(call('ZSCORE', prefix .. 'lock:' .. name, ticket)) or 0) > now
end

local function hold(name, ticket, lease)
  call('ZADD', prefix .. 'lock:' .. name, whole(now + lease), ticket)
  keep(prefix .. 'lock:' .. name, lease)
end

local function notes(tickets)
  local found = {}
  for i, ticket in ipairs(tickets) do
    found[i] = {ticket, call('GET', prefix .. 'holder:' .. ticket)}
  end
  return found
end

-- Visits the waiting workers in order until `visit` returns true, and drops the silent ones.
local function each_waiting(name, visit)
  local queue = prefix .. 'queue:' .. name
  for _, worker in ipairs(call('ZRANGE', queue, 0, -1)) do
    local priority = call('GET', prefix .. 'wants:' .. worker .. ':' .. name)
    if not priority then
      call('ZREM', queue, worker)
    elseif visit(worker, tonumber(priority)) then
      return
    end
  end
end

local function wake(name, permits)
  local free
  each_waiting(name, function(worker)
    free = free or permits - #holders(name)
    if free <= 0 then return true end
    if call('PUBLISH', prefix .. 'to:' .. worker, 'w' .. name) > 0 then
      free = free - 1
    else
      call('ZREM', prefix .. 'queue:' .. name, worker)
    end
  end)
end

local ops = {}

-- Opens every connection, so a restart is seen before anything is granted. A new server grants
-- nothing for `settle`, in which time the workers that knew the old one come back. If there was an
-- old one, its leases may still be in use, so it grants nothing until they have run out.
function ops.hello(known, settle, lease)
  local info = call('INFO', 'server')
  local run, uptime = info:match('run_id:(%x+)'), info:match('uptime_in_seconds:(%d+)')
  local stored, began, opens = unpack(call('HMGET', server, 'run', 'began', 'opens'))
  if stored ~= run then
    began = stored and now or math.min(now, (time[1] - uptime + 1) * 1000)
    opens = began + (stored and math.max(settle, lease) or settle)
  end
  if known ~= '' and known ~= run then opens = math.max(opens, began + lease) end
  call('HSET', server, 'run', run, 'began', whole(began), 'opens', whole(opens))
  call('PEXPIRE', server, DAY)
  return {run, micros}
end

-- Grants a permit unless others are ahead. With a `place`, the worker joins the queue or moves in
-- it, stays there if it has `more` waiters, and is told why it is refused. Without, a refusal is 0.
-- Repeating it with the same ticket is harmless.
function ops.take(name, ticket, permits, lease, worker, place, priority, more)
  local opens, token = unpack(call('HMGET', server, 'opens', 'token'))
  if not opens then return redis.error_reply('NOSCRIPT the state of the server is gone') end
  if call('EXISTS', prefix .. 'void:' .. ticket) == 1 then return 0 end
  local lock, queue = prefix .. 'lock:' .. name, prefix .. 'queue:' .. name
  call('ZREMRANGEBYSCORE', lock, '-inf', whole(now))
  local held = call('ZCARD', lock)
  local agreed = held > 0 and call('ZRANGE', lock, 0, 0)[1]:match('%d+$') or permits
  if agreed ~= permits then return place and {'permits', agreed} or 0 end
  if place then
    call('ZADD', queue, place, worker)
    call('PEXPIRE', queue, PLACE)
    call('SET', prefix .. 'wants:' .. worker .. ':' .. name, priority, 'PX', PLACE)
  end
  if now < tonumber(opens) then return place and {'closed', opens - now} or 0 end
  local free = permits - held
  each_waiting(name, function(other)
    if other == worker or free <= 0 then return true end
    free = free - 1
  end)
  if free <= 0 and not holds(name, ticket) then
    if not place then return 0 end
    if held < tonumber(permits) then wake(name, permits) end
    return {'busy', notes(holders(name))}
  end
  -- Tokens follow the clock, so that they go on rising when the data is lost.
  token = math.max((tonumber(token) or 0) + 1, micros)
  call('HSET', server, 'token', whole(token))
  hold(name, ticket, lease)
  if more == '0' then call('ZREM', queue, worker) end
  return token
end

function ops.leave(name, permits, worker)
  call('ZREM', prefix .. 'queue:' .. name, worker)
  wake(name, permits)
end

-- It may overtake a request that its worker has given up on, which must then take nothing.
function ops.release(name, ticket, permits)
  local held = holds(name, ticket)
  call('ZREM', prefix .. 'lock:' .. name, ticket)
  if not held then call('SET', prefix .. 'void:' .. ticket, 1, 'PX', VOID) end
  wake(name, permits)
  return held and 1 or 0
end

-- Nothing if the lease is lost. Else the priorities of the other workers that wait for the lock.
function ops.renew(name, ticket, lease, worker, note)
  if not holds(name, ticket) then return false end
  hold(name, ticket, lease)
  call('SET', prefix .. 'holder:' .. ticket, note, 'PX', lease)
  local priorities = {}
  each_waiting(name, function(other, priority)
    if other ~= worker then table.insert(priorities, priority) end
  end)
  return priorities
end

-- The holders of several locks at one instant.
function ops.holders(...)
  local found = {}
  for i, name in ipairs({...}) do found[i] = notes(holders(name)) end
  return {now, found}
end

function ops.graphs(worker, graph)
  local blocked = prefix .. 'blocked'
  call('SET', prefix .. 'graph:' .. worker, graph, 'PX', GRAPH)
  call('ZADD', blocked, whole(now + GRAPH), worker)
  call('ZREMRANGEBYSCORE', blocked, '-inf', whole(now))
  call('PEXPIRE', blocked, GRAPH)
  local found = {}
  for i, other in ipairs(call('ZRANGE', blocked, 0, -1)) do
    found[i] = call('GET', prefix .. 'graph:' .. other)
  end
  return found
end

function ops.tell(worker, message)
  call('PUBLISH', prefix .. 'to:' .. worker, message)
end

-- Lets a victim be failed if the deadlock was seen within `fresh`, none of its `count` waits has
-- been failed since, and the pairs of lock and ticket that follow them are still held.
function ops.mark_victim(victim, seen, fresh, count, ...)
  local rest = {...}
  if now > seen + fresh then return 0 end
  for i = 1, count do
    if call('EXISTS', prefix .. 'victim:' .. rest[i]) == 1 then return 0 end
  end
  for i = count + 1, #rest, 2 do
    if not holds(rest[i], rest[i + 1]) then return 0 end
  end
  call('SET', prefix .. 'victim:' .. victim, 1, 'PX', 2 * fresh)
  return 1
end

function ops.beat(worker, state)
  local workers = prefix .. 'workers'
  call('SET', prefix .. 'worker:' .. worker, state, 'PX', REMEMBERED)
  call('ZADD', workers, whole(now), worker)
  call('ZREMRANGEBYSCORE', workers, '-inf', whole(now - REMEMBERED))
  call('PEXPIRE', workers, REMEMBERED)
  call('PEXPIRE', server, DAY)
  return micros
end

function ops.goodbye(worker)
  call('DEL', prefix .. 'worker:' .. worker)
  call('ZREM', prefix .. 'workers', worker)
end

function ops.incident(record)
  call('XADD', prefix .. 'incidents', 'MAXLEN', MOST_INCIDENTS, '*', 'record', record)
  call('PEXPIRE', prefix .. 'incidents', DAY)
end

-- For the watcher: each worker's silence, connections and heartbeat, and the incidents since `after`.
function ops.roster(after)
  local found = {}
  local beats = call('ZRANGE', prefix .. 'workers', 0, -1, 'WITHSCORES')
  for i = 1, #beats, 2 do
    local state = call('GET', prefix .. 'worker:' .. beats[i])
    if state then
      local listening = call('PUBSUB', 'NUMSUB', prefix .. 'to:' .. beats[i])[2]
      table.insert(found, {beats[i], now - beats[i + 1], listening, state})
    end
  end
  return {found, call('XRANGE', prefix .. 'incidents', '(' .. after, '+')}
end

return ops[ARGV[2]](unpack(ARGV, 3))
